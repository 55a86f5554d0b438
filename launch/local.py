"""Processes on this machine, supervised by the command that starts them."""

import contextlib
import os
import shlex
import socket
import sys
import uuid
from pathlib import Path

import psutil

from ..common.errors import InputError
from ..common.paths import user_cache
from ..configs.section import Section, Size
from ..journal import Journal, RunFolder
from ..journal.lock import living_process
from .job import Job, worker_environment
from .launcher import Command, Handle, Launcher, Progress
from .processes import free_port
from .restarts import Restart
from .supervise import log_path, supervise


class LocalSettings(Section):
    processes: Size
    """How many to start."""


class Local(Launcher[LocalSettings]):
    """Several processes on this machine. It always waits."""

    Settings = LocalSettings

    @property
    def processes(self) -> int:
        return self.settings.processes

    def risk(self, command: Command, handle: Handle) -> str | None:
        if handle["host"] != socket.gethostname():  # Then nothing is done.
            return None
        if command == "stop":
            return f"signal process {handle['pid']!r}, which may be any of yours"
        in_cache = Path(os.path.normpath(handle["logs"])).parent == Path(user_cache(), "logs")
        return None if in_cache else f"read files in {handle['logs']!r}"

    def render(self, job: Job) -> str:
        coordinator = f"127.0.0.1:{free_port()}"
        lines = ["#!/usr/bin/env bash", "trap 'kill -KILL $(jobs -p) 2>/dev/null' EXIT"]
        for process in range(job.processes):
            variables = {**job.environment, **worker_environment(process, range(job.processes), coordinator)}
            lines.append(
                shlex.join(["env", *(f"{k}={v}" for k, v in variables.items()), *_command(job)]) + " &"
            )
        return "\n".join([*lines, f"for _ in $(seq {job.processes}); do wait -n || exit; done", ""])

    def submit(self, job: Job) -> Handle:
        folder = Path(user_cache(), "logs", f"{job.name}-{uuid.uuid4().hex[:8]}")
        folder.mkdir(parents=True)
        return {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "born": psutil.Process().create_time(),
            "logs": str(folder),
        }

    def run(self, job: Job, handle: Handle) -> int:
        def record(restart: Restart) -> None:
            with Journal(RunFolder(job.run_dir)) as journal:
                journal.event("restart", **restart._asdict())

        status = supervise(job, _command(job), Path(handle["logs"]), record)
        Path(handle["logs"], "status").write_text(str(int(status)))
        return status

    def progress(self, handle: Handle, seconds: float) -> Progress:
        if handle["host"] != socket.gethostname():
            return Progress("unknown", detail=f"launched on {handle['host']}")
        alive = living_process(handle["pid"], handle["born"])
        with contextlib.suppress(FileNotFoundError, ValueError):
            return Progress("ended", int(Path(handle["logs"], "status").read_text()))
        return Progress("running") if alive else Progress("ended", 1, "the launcher was killed")

    def logs(self, handle: Handle, process: int) -> str:
        _check_here(handle)
        path = log_path(Path(handle["logs"]), process)
        return path.read_text(errors="replace") if path.exists() else ""

    def stop(self, handle: Handle) -> None:
        _check_here(handle)
        if supervisor := living_process(handle["pid"], handle["born"]):
            supervisor.terminate()


def _command(job: Job) -> list[str]:
    folder = job.snapshot.unpack(user_cache() / "snapshots")
    return ["env", f"MESHRUN_PYTHON={sys.executable}", "bash", str(folder / "start.sh"), *job.arguments]


def _check_here(handle: Handle) -> None:
    if handle["host"] != socket.gethostname():
        raise InputError(f"This job was launched on {handle['host']}. Run the command there.")
