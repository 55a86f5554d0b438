"""A run folder may be anyone's, and so may its `launch.json` and `compiled/`."""

import json
import re
import shutil
import socket
import subprocess

import psutil
import pytest

from meshrun.cli.main import run
from meshrun.launch.local import Local
from tests.support import ROOT, TINY

SSH = {
    "format": 1,
    "launcher": "ssh",
    "settings": {"hosts": ["ash"]},
    "handle": {"run_dir": "/moved", "launch": "one", "time": 0},
    "time": 1,
}
SLURM = SSH | {
    "launcher": "slurm",
    "settings": {"nodes": 1},
    "handle": {"id": "7", "logs": "/logs/run-first-0a1b2c/7"},
}


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    """Writes a record into a folder. Every program that a launcher knows only notes that it was called."""
    for name in ("ssh", "squeue", "scancel", "kubectl", "gcloud"):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} >>"{tmp_path}/called"\necho RUNNING None')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (folder := tmp_path / "run").mkdir()

    def write(record):
        (folder / "launch.json").write_text(record if isinstance(record, str) else json.dumps(record))
        return str(folder)

    return write


@pytest.mark.parametrize(
    "record",
    [
        *("", "[]", "7", "{}", '{"format": 1}', pytest.param("[" * 100_000, id="deep")),
        SSH | {"launcher": "os:system"},
        SSH | {"time": "noon"},
        SSH | {"path": 3},
        SSH | {"path": "\0"},
        SSH | {"handle": {}},
        SSH | {"handle": []},
        SSH | {"handle": SSH["handle"] | {"launch": "$(touch called)"}},
        SSH | {"handle": SSH["handle"] | {"launch": "../.."}},
        SSH | {"settings": {}},
        SSH | {"settings": {"hosts": ["-oProxyCommand=theirs"]}},
        SSH | {"settings": {"host_file": "hosts"}},
        SSH | {"launcher": "local", "settings": {"processes": 1}, "handle": {"pid": 1}},
        SLURM | {"handle": SLURM["handle"] | {"id": "--me"}},
    ],
)
def test_a_malformed_record_gets_a_message_and_runs_nothing(theirs, tmp_path, capsys, record):
    folder = theirs(record)
    with open("hosts", "w") as file:
        file.write("ash")
    for command in (["status"], ["logs"], ["stop"], ["logs", "--trust"]):
        assert run([*command, folder]) == 2
        assert "is damaged" in capsys.readouterr().err
    assert not (tmp_path / "called").exists()


def test_a_process_that_a_record_names_is_signalled_only_on_trust(theirs, tmp_path, capsys):
    (tmp_path / "0.log").write_text("private")
    (tmp_path / "status").write_text("0")
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE) as mine:
        born = psutil.Process(mine.pid).create_time()
        handle = {"host": socket.gethostname(), "pid": mine.pid, "born": born, "logs": str(tmp_path)}
        folder = theirs(SSH | {"launcher": "local", "settings": {"processes": 1}, "handle": handle})
        assert [run([command, folder]) for command in ("status", "logs", "stop")] == [0, 2, 2]
        assert capsys.readouterr().out.startswith("unknown")
        assert mine.poll() is None
        assert run(["stop", folder, "--trust"]) == 0
        assert mine.wait(10) == -15


def test_a_schedulers_job_can_be_stopped_from_another_machine(theirs, tmp_path):
    folder = theirs(SLURM)
    assert [run(["status", folder]), run(["stop", folder])] == [0, 0]
    assert set((tmp_path / "called").read_text().split()) == {"squeue", "scancel"}


def test_stop_writes_nothing_outside_the_folder(theirs, tmp_path):
    folder = theirs(SSH | {"handle": SSH["handle"] | {"run_dir": str(tmp_path / "other")}})
    assert run(["stop", folder]) == 0
    assert not (tmp_path / "other").exists()

    (tmp_path / "run/agents/one/stop").unlink()
    (tmp_path / "run/agents/one/.stop.draft").symlink_to(tmp_path / "notes")
    assert run(["stop", folder]) == 2
    assert not (tmp_path / "notes").exists()


def test_a_record_of_the_first_release_opens(tmp_path, capsys):
    folder = str(shutil.copytree(ROOT / "tests/stored/run-v1/run", tmp_path / "run"))
    assert run(["status", folder, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["launcher"] == "local"
    assert run(["logs", folder]) == 2
    assert "launched on laptop" in capsys.readouterr().err


def test_each_launch_compiles_into_a_folder_that_nobody_has_seen(monkeypatch, capsys):
    names = []

    def finish(self, job, handle):
        names.append(job.environment["MESHRUN_COMPILED"])
        with open(f"{handle['logs']}/status", "w") as file:
            file.write("0")

    monkeypatch.setattr(Local, "run", finish)
    launch = ["launch", "local", "--processes=1", *TINY]
    assert [run([*launch, "--dry-run"]), run(launch), run(launch)] == [0, 0, 0]
    assert re.findall(r"MESHRUN_COMPILED=(\w{32})", capsys.readouterr().out) == [names[0]] != [names[1]]
