"""Losses that go wrong, and chips that do."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from meshrun.configs import RunError, load_config
from meshrun.configs.run import RecoveryConfig
from meshrun.trainer import train
from meshrun.trainer.data.loader import TrainBatches
from meshrun.trainer.loss_stats import LossStats
from meshrun.trainer.trainer import Trainer
from tests.support import assert_trees_equal, events, kept_steps, losses, scalar, write_documents


@pytest.fixture
def spoil_batches(monkeypatch):
    """Changes the batches with those numbers, at whichever step they come."""
    read = TrainBatches.read

    def spoil(numbers, change):
        def spoilt(self, index, rows):
            arrays = read(self, index, rows)
            return arrays | change(arrays) if self._data.batch_at(index + 1) in numbers else arrays

        monkeypatch.setattr(TrainBatches, "read", spoilt)

    return spoil


def not_a_number(batch):
    return {"weights": batch["weights"] * np.float32("nan")}


def test_one_bad_batch_is_skipped_and_nothing_more(spoil_batches, tmp_path):
    spoil_batches({3}, not_a_number)
    state, _ = train(scalar(f"run.dir={tmp_path}"))
    assert [loss is None for loss in losses(tmp_path)] == [False, False, True, False, False, False]
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(state))
    assert not events(tmp_path, "rollback")


def test_a_loss_that_stays_nan_fails_the_run_and_keeps_the_last_good_step(spoil_batches, tmp_path):
    spoil_batches(range(3, 1000), not_a_number)
    with pytest.raises(RunError, match=r"not been finite since step 3\. Giving up after 3 rollbacks"):
        train(scalar(f"run.dir={tmp_path}", "checkpoint={every: 2, keep: 1}"))
    assert kept_steps(tmp_path) == [2]


def test_a_spike_is_rolled_back_and_skipped_and_the_saved_config_reproduces_the_run(spoil_batches, tmp_path):
    write_documents(tmp_path / "text.jsonl", count=400)
    spoil_batches(range(44, 49), lambda batch: {"targets": 255 - batch["targets"]})
    keys = f"data.train={tmp_path}/text.jsonl", "data.eval=null", "run.steps=60", "recovery.patience=4"
    state, _ = train(scalar(*keys, "checkpoint={every: 6, keep: 2}", f"run.dir={tmp_path}/run"))
    (rollback,) = events(tmp_path / "run", "rollback")
    assert (rollback["at"], rollback["step"], rollback["skip_batches"]) == (44, 36, [[40, 47]])
    assert len(losses(tmp_path / "run")) == 60
    assert len(list(tmp_path.glob("run/checkpoints/42.rolled-back-*/meshrun.json"))) == 1

    again = train(load_config(tmp_path / "run/config.yaml", [f"run.dir={tmp_path}/again"]))
    assert_trees_equal(again.state, state)
    assert not events(tmp_path / "again", "rollback")
    assert train(scalar(*keys, f"run.dir={tmp_path}/run", "run.steps=61")).state.step == 61


def onset(curve):
    def after(health, each):
        return health.after(*each, np.True_, RecoveryConfig()), None

    return jax.lax.scan(after, LossStats.first(), (np.arange(len(curve)) + 1, np.float32(curve)))[0].onset


@pytest.mark.parametrize("noise", [0, 0.02, 0.3])
def test_only_a_lasting_rise_is_divergence(noise):
    steps = np.arange(1, 20_001)
    healthy = 2 + 9 / np.sqrt(steps) + np.random.default_rng(0).normal(0, noise, steps.size)
    assert onset(healthy) == 0
    assert onset(healthy + 8 * (steps % 1000 < 5)) == 0
    assert onset(healthy + 5 * (steps >= 7000)) == 7000
    assert 7000 < onset(healthy + np.maximum(steps - 7000, 0) / 100) < 7400


@pytest.fixture
def miscompute(monkeypatch):
    """Has one device's share of a weight come out wrong, at those calls of the step."""
    run, count = Trainer.train, itertools.count(1)

    def spoil(calls, device):
        def wrong(weight):
            shards = [s.data + 0.001 * (s.device.id == device) for s in weight.addressable_shards]
            return jax.make_array_from_single_device_arrays(weight.shape, weight.sharding, shards)

        def spoilt_train(trainer):
            def step(*arguments, compiled=trainer.compiled):
                state, metrics = compiled(*arguments)
                if next(count) in calls:
                    weights, tree = jax.tree.flatten(state.params)
                    weights[0] = wrong(weights[0])
                    state = dataclasses.replace(state, params=tree.unflatten(weights))
                return state, metrics

            trainer.compiled = step
            return run(trainer)

        monkeypatch.setattr(Trainer, "train", spoilt_train)

    return spoil


@pytest.mark.parametrize(
    ("mesh", "call", "symptom"),
    [pytest.param("{data: 8}", 3, "replicas", marks=pytest.mark.slow), ("{fsdp: 8}", 5, "a replay")],
)
def test_a_wrong_chip_is_named_and_its_work_done_again(miscompute, tmp_path, mesh, call, symptom):
    keys = f"mesh={mesh}", "checkpoint.every=2", "recovery.check_every=5"
    expected, _ = train(scalar(*keys, f"run.dir={tmp_path}/sound", "recovery.check_every=null"))
    miscompute({call}, device=5)
    state, _ = train(scalar(*keys, f"run.dir={tmp_path}/run"))
    (found,) = events(tmp_path / "run", "miscomputed")
    assert found["symptom"].startswith(symptom)
    assert [device.split()[0] for device in found["devices"]] == ["cpu:5"]
    assert len(events(tmp_path / "run", "rollback")) == 1
    assert_trees_equal(state, expected)
