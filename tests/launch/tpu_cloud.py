"""The stand-in gcloud, as a test sees it."""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.launch import stand_in_gcloud


class Cloud:
    def __init__(self, folder):
        self.folder = folder

    def gcloud(self, *arguments):
        subprocess.run([self.folder / "bin/gcloud", *arguments], check=True)

    def create(self, name, *flags):
        self.gcloud("compute", "tpus", "queued-resources", "create", name, "--runtime-version=any", *flags)

    def resources(self):
        return sorted(path.stem for path in self.folder.glob("*.json"))

    def calls(self, verb):
        lines = (self.folder / "calls").read_text().splitlines() if (self.folder / "calls").exists() else []
        return [words for words in map(json.loads, lines) if verb in words[3:5]]

    def processes(self):
        """Supervisors, and everything on the hosts."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get("STAND_IN_CLOUD") == str(self.folder):
                    found.append(process)
        return found


@contextlib.contextmanager
def stand_in_cloud(folder, monkeypatch):
    (folder / "bin").mkdir(parents=True)
    (gcloud := folder / "bin/gcloud").write_text(
        f'#!/bin/sh\nexec {shlex.join([sys.executable, "-IS", stand_in_gcloud.__file__])} "$@"\n'
    )
    gcloud.chmod(0o755)
    monkeypatch.setenv("PATH", f"{gcloud.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN_CLOUD", str(folder))
    monkeypatch.setenv("MESHRUN_PYTHON", sys.executable)
    assert Path(shutil.which("gcloud")) == gcloud
    cloud = Cloud(folder)
    try:
        yield cloud
    finally:
        while left := cloud.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
