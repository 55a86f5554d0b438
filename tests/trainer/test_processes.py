"""Real processes, joined over loopback."""

import signal
import subprocess

import numpy as np
import psutil
import pytest

from meshrun.trainer import train
from tests.support import (
    MESHRUN,
    TINY,
    events,
    kept_steps,
    losses,
    meshrun,
    rows,
    tiny,
    wait_for,
    write_documents,
)

pytestmark = pytest.mark.integration

LOCAL = ["launch", "local", "--cpu-devices", "2", "--processes"]
SIX_AXES = "mesh={data: 2, stage: 2, fsdp: 2, expert: 2, context: 2, tensor: 2}"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Two files of unequal length, and the losses of 30 steps in one process."""
    root = tmp_path_factory.mktemp("alone")
    write_documents(root / "short.jsonl", count=12)
    write_documents(root / "long.jsonl", count=20, seed=1)
    keys = [f"data.train={root}/*.jsonl", "data.eval=0.1", "model.dropout=0.1", "optimizer.decay_steps=30"]
    return keys, train(tiny(*keys, f"run.dir={root}/run", "run.steps=30")).metrics


@pytest.mark.slow
def test_a_run_moves_between_two_processes_and_one(alone, tmp_path):
    keys, expected = alone
    words = ["quickstart", *TINY, *keys, f'run.dir={tmp_path}/it\'s "a b" $HOME']
    meshrun(*LOCAL, 2, *words, "mesh={stage: 2, context: 2}", "run.steps=10", "checkpoint.every=0.01s")
    metrics = train(tiny(*words[1:], "run.steps=30")).metrics
    np.testing.assert_allclose([r["loss"] for r in metrics], [r["loss"] for r in expected], rtol=1e-4)
    np.testing.assert_allclose(metrics[-1]["eval_loss"], expected[-1]["eval_loss"], rtol=1e-4)
    assert losses(tmp_path / 'it\'s "a b" $HOME')


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "devices", "mesh"), [(2, 32, SIX_AXES), (4, 2, "mesh={expert: 2, context: 2, tensor: 2}")]
)
def test_experts_on_many_axes_across_processes(tmp_path, processes, devices, mesh):
    keys = ["model.family=mixtral", "data.batch_size=16", "run.steps=3"]
    launch = ["launch", "local", "--processes", processes, "--cpu-devices", devices, "--max-restarts", 0]
    meshrun(*launch, *TINY, *keys, mesh, f"run.dir={tmp_path}/many")
    expected = train(tiny(*keys, f"run.dir={tmp_path}/one")).metrics
    np.testing.assert_allclose(losses(tmp_path / "many"), [row["loss"] for row in expected], rtol=1e-5)
    assert rows(tmp_path / "many/metrics.jsonl")[0]["expert_load"] == pytest.approx(
        expected[0]["expert_load"]
    )
    assert expected[0]["tokens"] == 16 * 16


@pytest.fixture
def endless(alone, tmp_path):
    started = []

    def start(*command):
        words = [*TINY, *alone[0], f"run.dir={tmp_path}", "run.steps=1000000", "checkpoint.every=5"]
        started.append(subprocess.Popen([*MESHRUN, *command, *words], stderr=subprocess.DEVNULL))
        wait_for(lambda: kept_steps(tmp_path))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def worker(launcher, index):
    children = psutil.Process(launcher.pid).children()
    return next(child for child in children if child.environ().get("MESHRUN_PROCESS") == str(index))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits_75(endless, tmp_path, number):
    process = endless("train")
    process.send_signal(number)
    assert process.wait(60) == 75
    assert kept_steps(tmp_path)[-1] == events(tmp_path, "stop")[0]["step"] == len(losses(tmp_path))


def test_two_processes_survive_a_sigterm_to_one_and_a_kill_of_one(endless, alone, tmp_path):
    launcher = endless(*LOCAL, "2")
    worker(launcher, 1).terminate()
    (restored,) = wait_for(lambda: events(tmp_path, "restore"))
    assert restored["step"] == events(tmp_path, "stop")[0]["step"]

    wait_for(lambda: kept_steps(tmp_path)[-1] > max(restored["step"], 30))
    worker(launcher, 1).kill()
    wait_for(lambda: len(events(tmp_path, "restore")) == 2)
    wait_for(lambda: len(losses(tmp_path)) > events(tmp_path, "restore")[1]["step"])
    launcher.terminate()
    assert launcher.wait(60) == 75
    assert [event["status"] for event in events(tmp_path, "restart")] == [75, -9]
    steps = [row["step"] for row in rows(tmp_path / "metrics.jsonl")]
    assert steps == list(range(1, kept_steps(tmp_path)[-1] + 1))
    np.testing.assert_allclose(losses(tmp_path)[:30], [row["loss"] for row in alone[1]], rtol=1e-4)
