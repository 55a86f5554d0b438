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
from meshrun.trainer.recovery import corruption
from meshrun.trainer.recovery.sketches import devices_that_differ, sketch
from meshrun.trainer.trainer import Trainer
from tests.support import assert_trees_equal, events, kept_steps, losses, scalar, tiny, write_documents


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

    def spoil(calls, device, damage=lambda shard: shard + 0.001):
        def wrong(weight):
            shards = [damage(s.data) if s.device.id == device else s.data for s in weight.addressable_shards]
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


def last_bit(shard):
    return shard.at[0, 0].set(np.nextafter(shard[0, 0], np.float32(9)))


@pytest.mark.parametrize(
    ("mesh", "damage", "symptoms"),
    [
        ("{fsdp: 8}", lambda shard: shard.at[0, :32].multiply(-1), ["a replay"]),
        ("{fsdp: 8}", lambda shard: shard * 1.001, []),
        pytest.param("{data: 8}", last_bit, ["replicas"], marks=pytest.mark.integration),
    ],
)
def test_on_gpus_rounding_is_forgiven_in_a_replay_but_not_between_replicas(
    mesh, damage, symptoms, miscompute, monkeypatch, tmp_path
):
    monkeypatch.setattr(corruption, "repeats_bitwise", lambda _: False)
    miscompute({5}, 5, damage)
    train(scalar(f"mesh={mesh}", "checkpoint.every=2", "recovery.check_every=5", f"run.dir={tmp_path}"))
    found = [(event["symptom"][:8], event["devices"][0][:5]) for event in events(tmp_path, "miscomputed")]
    assert found == [(symptom, "cpu:5") for symptom in symptoms]


def test_a_sketch_sees_one_damaged_block_among_millions_of_weights():
    rng, mesh = np.random.default_rng(0), jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    weights = rng.normal(0, 0.02, (2048, 1000)).astype(np.float32)

    def sketch_of(array):
        return sketch({"w": jax.device_put(array, jax.NamedSharding(mesh, jax.P("x")))})

    sound = sketch_of(weights)
    assert not devices_that_differ(sound, sketch_of(weights * rng.normal(1, 0.01, weights.shape)))
    tile_damages = np.negative, np.zeros_like, np.transpose, lambda tile: tile * np.nan
    for damage, side in [
        *zip(tile_damages, itertools.repeat(32)),
        (lambda _: 100, 1),
        (lambda _: 0.5, 1),
    ] * 2:
        row, column, damaged = 32 * rng.integers(64), 32 * rng.integers(31), weights.copy()
        tile = np.s_[row : row + side, column : column + side]
        damaged[tile] = damage(weights[tile])
        assert devices_that_differ(sound, sketch_of(damaged)) == {mesh.devices[row // 512]}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_step_that_adds_in_another_order_in_16_bits_is_no_corruption(family, tmp_path):
    """Microbatches reorder far more sums than a GPU's atomics do. GPT-2 has a gradient that is all rounding."""
    keys = (
        f"model.family={family}",
        "step.precision=bf16",
        "data.batch_size=16",
        "optimizer={lr: 1e-3, decay_steps: 40}",
    )
    train(tiny(*keys, "run.steps=30", f"run.dir={tmp_path}/0"))
    states = [
        train(
            tiny(
                *keys,
                f"run={{steps: 31, dir: {tmp_path}/{n}, branch_from: {tmp_path}/0}}",
                f"step.microbatches={n}",
            )
        ).state
        for n in (1, 2)
    ]
    sketches = [sketch((state.params, state.opt_state)) for state in states]
    assert any((each != sketches[1][key]).any() for key, each in sketches[0].items())
    assert not devices_that_differ(*sketches)
