"""What survives when saving, or the loss, goes wrong."""

import threading

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from meshrun.configs import RunError
from meshrun.configs.run import CheckpointConfig
from meshrun.journal import Journal, RunFolder
from meshrun.trainer import train
from meshrun.trainer.checkpoint.saver import Saver
from meshrun.trainer.data.batches import TrainBatches
from tests.support import kept_steps, rows, tiny

STATE = {"weight": np.ones(4, np.float32)}


@pytest.fixture
def saver(tmp_path):
    folder = RunFolder(tmp_path)
    with Journal(folder) as journal:
        yield Saver(CheckpointConfig(keep=1), folder, journal)


def test_the_old_checkpoint_survives_until_the_next_is_whole(saver, tmp_path, monkeypatch):
    reached, release = threading.Event(), threading.Event()
    finalize = ocp.StandardCheckpointHandler.finalize

    def stall_at_step_4(self, directory):
        if directory.name.startswith("4"):
            reached.set()
            release.wait(60)
        finalize(self, directory)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", stall_at_step_4)
    saver.save(2, STATE, {})
    saver.save(4, STATE, {})
    assert reached.wait(60)
    assert kept_steps(tmp_path) == [2]
    release.set()
    saver.close()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["4"]


def test_non_finite_weights_are_never_saved(saver, tmp_path):
    with pytest.raises(RunError, match="no longer finite at step 2"):
        saver.save(2, {"weight": np.float32([1, np.inf])}, {})
    assert kept_steps(tmp_path) == []


def test_a_failure_of_the_last_background_save_fails_the_run(tmp_path, monkeypatch):
    def fail_at_step_6(self, directory):
        if directory.name.startswith("6"):
            raise OSError("No space left on device")

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", fail_at_step_6)
    with pytest.raises(RunError, match=f"Cannot save {tmp_path}/checkpoints/6: No space left"):
        train(tiny(f"run.dir={tmp_path}", "checkpoint={every: 4, keep: 1}"))
    assert kept_steps(tmp_path) == [4]
    assert rows(tmp_path / "events.jsonl")[-1]["event"] == "fault"


def test_a_loss_that_stays_nan_fails_the_run_and_keeps_the_last_good_step(tmp_path, monkeypatch):
    read = TrainBatches.read

    def poisoned_from_step_3(self, batch, rows):
        arrays = read(self, batch, rows)
        return arrays | {"weights": arrays["weights"] * np.float32("nan" if batch >= 2 else 1)}

    monkeypatch.setattr(TrainBatches, "read", poisoned_from_step_3)
    with pytest.raises(RunError, match="not been finite since step 3"):
        train(tiny(f"run.dir={tmp_path}", "checkpoint={every: 2, keep: 1}"))
    assert kept_steps(tmp_path) == [2]


def test_the_loop_reads_from_the_devices_only_at_log_lines(tmp_path, monkeypatch):
    array_type, reads = type(jax.numpy.zeros(())), []
    value = array_type._value
    monkeypatch.setattr(array_type, "_value", property(lambda self: reads.append(1) or value.fget(self)))

    def count(steps, every):
        reads.clear()
        train(tiny(f"run.dir={tmp_path}/{steps}", f"run.steps={steps}", f"log.every={every}"))
        return len(reads)

    assert 0 < count(steps=4, every=2) == count(steps=40, every=20)
