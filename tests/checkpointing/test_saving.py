"""What survives when saving goes wrong, and what saving costs."""

import dataclasses
import itertools
import threading

import jax
import numpy as np
import pytest

from meshrun.checkpointing import tiers, writer
from meshrun.checkpointing.writer import SaveSchedule
from meshrun.configs import RunError
from meshrun.planner.totals import best_interval, seconds_between_failures
from meshrun.trainer import train
from meshrun.trainer.step import TrainStep
from tests.support import assert_trees_equal, events, kept_steps, rows, scalar, wait_for


@pytest.fixture
def before_finishing(monkeypatch):
    """Has a function called with each step whose arrays have just been written."""
    monkeypatch.setattr(writer, "RETRY_SECONDS", (0.01, 0.01))
    finish = tiers.finish_writing
    return lambda act: monkeypatch.setattr(tiers, "finish_writing", lambda p: act(int(p.name)) or finish(p))


def full_disk():
    raise OSError("No space left on device")


def test_the_loop_goes_on_and_the_old_checkpoint_stays_while_a_save_stalls(before_finishing, tmp_path):
    kept_meanwhile = []

    def stall(step):
        if step == 8:
            wait_for(lambda: len(rows(tmp_path / "metrics.jsonl")) == 12)
            kept_meanwhile.extend(kept_steps(tmp_path))

    before_finishing(stall)
    train(scalar(f"run.dir={tmp_path}", "run.steps=12", "checkpoint={every: 4, keep: 1}"))
    assert kept_meanwhile == [4]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["12"]


def test_non_finite_weights_are_never_saved(tmp_path, monkeypatch):
    def spoilt(*arguments):
        state, metrics = train_step(*arguments)
        factor = jax.numpy.where(state.step == 4, np.inf, 1)
        return dataclasses.replace(state, params=jax.tree.map(lambda w: w * factor, state.params)), metrics

    train_step = TrainStep.train_step
    monkeypatch.setattr(TrainStep, "train_step", spoilt)
    with pytest.raises(RunError, match="no longer finite at step 4"):
        train(scalar(f"run.dir={tmp_path}", "run.steps=4", "checkpoint={every: 2, keep: 1}"))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["2"]


def test_storage_that_fails_for_a_moment_is_tried_again(before_finishing, tmp_path):
    tries = itertools.count()
    before_finishing(lambda _: next(tries) < 2 and full_disk())
    train(scalar(f"run.dir={tmp_path}"))
    assert (len(events(tmp_path, "save_failed")), kept_steps(tmp_path)) == (2, [6])


def test_storage_that_stays_full_fails_the_run_and_spares_older_checkpoints(before_finishing, tmp_path):
    before_finishing(lambda step: step == 6 and full_disk())
    with pytest.raises(RunError, match=f"Cannot save {tmp_path}/checkpoints/6: No space left"):
        train(scalar(f"run.dir={tmp_path}", "checkpoint={every: 4, keep: 1}"))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["4"]
    assert rows(tmp_path / "events.jsonl")[-1]["event"] == "fault"


@pytest.mark.parametrize(
    ("damage", "resumed_from"), [(False, 6), pytest.param(True, 4, marks=pytest.mark.slow)]
)
def test_the_local_tier_is_used_if_it_is_sound(before_finishing, tmp_path, damage, resumed_from):
    keys = "run.steps=7", f"checkpoint={{every: 4, local_every: 2, local_dir: {tmp_path}/fast}}"
    broken = threading.Event()
    before_finishing(lambda step: step == 7 and not broken.is_set() and full_disk())
    with pytest.raises(RunError):
        train(scalar(*keys, f"run.dir={tmp_path}/run"))
    broken.set()
    (shards,) = tmp_path.glob("fast/*/*")
    if damage:
        content = bytearray(shards.read_bytes())
        content[len(content) // 2] ^= 1
        shards.write_bytes(content)
    state, _ = train(scalar(*keys, f"run.dir={tmp_path}/run"))
    assert [event["step"] for event in events(tmp_path / "run", "restore")] == [resumed_from]
    assert_trees_equal(state, train(scalar("run.steps=7", f"run.dir={tmp_path}/unbroken")).state)
    assert not list(tmp_path.glob("fast/*"))


def test_the_automatic_interval_wastes_least():
    cost, between_failures = 5, 3 * 3600
    intervals = np.arange(10, 5000)
    waste = cost / intervals + intervals / (2 * between_failures)
    assert best_interval(cost, between_failures) == pytest.approx(intervals[waste.argmin()], rel=0.01)

    def interval(blocked, restarts):
        automatic = SaveSchedule("auto", 0, seconds_between_failures(8, restarts, 3600))
        automatic.measured(blocked, seconds=blocked)
        return automatic.interval()

    assert interval(blocked=4, restarts=0) == pytest.approx(2 * interval(blocked=1, restarts=0))
    assert interval(blocked=1, restarts=30) < interval(blocked=1, restarts=0) / 3


def test_between_log_lines_the_loop_reads_only_whether_a_step_was_finite(tmp_path, monkeypatch):
    array_type, reads = type(jax.numpy.zeros(())), []
    value = array_type._value
    monkeypatch.setattr(array_type, "_value", property(lambda self: reads.append(1) or value.fget(self)))

    def count(steps, every):
        reads.clear()
        train(scalar(f"run.dir={tmp_path}/{steps}", f"run.steps={steps}", f"log.every={every}"))
        return len(reads)

    # The loss and the gradient's norm, of a step that the host has already waited for.
    assert 0 < count(steps=4, every=2) - 2 * 4 == count(steps=40, every=20) - 2 * 40
