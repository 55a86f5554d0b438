"""Real processes that hang, fail, slow down and go missing. A `sitecustomize` module makes them."""

import json
import os
import subprocess

import numpy as np
import pytest

from meshrun.launch.processes import free_port
from meshrun.trainer import train
from meshrun.trainer.recovery.peers import Position, culprit
from tests.support import MESHRUN, TINY, events, losses, meshrun, tiny

SABOTAGE = """
import os, pathlib, signal, time

def first_time(name):
    marker = pathlib.Path({folder!r}, name)
    return not marker.exists() and not marker.touch()

if os.environ.get("MESHRUN_HOST") == "1":
    from meshrun.trainer.data.loader import TrainBatches
    def sabotaged_read(self, index, rows, read=TrainBatches.read):
        {action}
        return read(self, index, rows)
    TrainBatches.read = sabotaged_read
"""
KEYS = [*TINY, "run.steps=30", "checkpoint.every=4"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return [row["loss"] for row in train(tiny(*KEYS, f"run.dir={tmp_path_factory.mktemp('alone')}")).metrics]


@pytest.fixture
def sabotage(tmp_path):
    def write(action):
        (tmp_path / "sitecustomize.py").write_text(SABOTAGE.format(folder=str(tmp_path), action=action))

    return write


def launch(folder, *more):
    local = "launch", "local", "--processes", 2, "--cpu-devices", 1
    return meshrun(*local, *KEYS, "run.dir=run", *more, cwd=folder).stderr


@pytest.mark.integration
def test_a_slow_host_is_named_and_a_stuck_one_is_restarted(sabotage, undisturbed, tmp_path):
    sabotage('time.sleep(600 if index == 25 and first_time("stuck") else 0.15 * (index < 25))')
    said, run = launch(tmp_path, "recovery.hang_seconds=3"), tmp_path / "run"
    assert events(run, "slow_host")[0]["host"].endswith("(process 1)")
    (hang,) = events(run, "hang")
    assert (hang["host"].split()[-1], hang["activity"]) == ("1)", "data")
    assert "in sabotaged_read" in said
    np.testing.assert_allclose(losses(run), undisturbed, rtol=1e-5)

    status = json.loads(meshrun("status", run, "--json").stdout)
    assert (status["state"], status["restarts"]) == ("finished", 1)
    assert 0 < status["goodput"] < 1
    assert min(status["seconds"][part] for part in ("steps", "startup", "save", "downtime")) > 0


@pytest.mark.slow
def test_a_host_that_keeps_failing_is_left_out(sabotage, undisturbed, tmp_path):
    sabotage("os.kill(os.getpid(), 9)")
    assert "Going on with 1 of 2 processes" in launch(tmp_path, "--min-processes", 1)
    assert [event["processes"] for event in events(tmp_path / "run", "start")] == [2, 2, 1]
    np.testing.assert_allclose(losses(tmp_path / "run"), undisturbed, rtol=1e-5)


@pytest.mark.slow
def test_a_frozen_process_is_named_and_restarted(sabotage, undisturbed, tmp_path):
    sabotage('index == 20 and first_time("frozen") and os.kill(os.getpid(), signal.SIGSTOP)')
    said = launch(tmp_path)
    assert "process 1 was frozen" in said
    assert "(most recent call first)" in said
    np.testing.assert_allclose(losses(tmp_path / "run"), undisturbed, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("action", ["1 / 0", "os.kill(os.getpid(), 9)"])
def test_without_a_launcher_the_others_end_by_themselves(sabotage, tmp_path, action):
    sabotage(f"index == 20 and {action}")
    shared = {
        "MESHRUN_COORDINATOR": f"127.0.0.1:{free_port()}",
        "MESHRUN_PROCESSES": "2",
        "PYTHONPATH": str(tmp_path),
    }
    command = [*MESHRUN, "train", *KEYS, f"run.dir={tmp_path}/run"]
    first, second = (
        subprocess.Popen(command, env=os.environ | shared | {"MESHRUN_PROCESS": n, "MESHRUN_HOST": n})
        for n in "01"
    )
    try:
        assert second.wait(120) in (1, -9)
        assert first.wait(120) != 0
    finally:
        first.kill()
        second.kill()


def test_the_host_that_the_others_wait_for_is_the_culprit():
    def blamed(*stands):
        return culprit([Position(str(n), *stand, 0, 0) for n, stand in enumerate(stands)]).host

    assert blamed((9, "steps"), (9, "steps"), (12, "silent")) == "2"
    assert blamed((9, "steps"), (7, "steps"), (9, "steps")) == "1"
    assert blamed((9, "steps"), (9, "steps"), (9, "save")) == "2"
