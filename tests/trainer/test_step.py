"""The step's arithmetic, on a task whose losses and gradients can be read off its batch."""

import jax
import numpy as np
import pytest

from meshrun.configs import InputError
from meshrun.trainer.memory import explaining_shortage
from meshrun.trainer.tasks import _TASKS, Loss, Task
from tests.support import assert_trees_equal, packed_batch, step_of

SGD = "optimizer={name: sgd, lr: 1, warmup_steps: 0, schedule: constant, weight_decay: 0, betas: [0, 0]}"


class Dictated(Task):
    """Each row states its loss, its weight, and its gradient for the first row of the embedding."""

    def example(self, row, draw):
        return {"loss": np.float32(0), "weight": np.float32(0), "gradient": np.zeros(32, np.float32)}

    def loss(self, model, batch, keys):
        row = model.embedding.weight[0]
        losses = batch["loss"] + (batch["gradient"] * (row - jax.lax.stop_gradient(row))).sum(-1)
        return Loss((losses * batch["weight"]).sum(), batch["weight"].sum(), {})


@pytest.fixture
def dictated(monkeypatch):
    monkeypatch.setitem(_TASKS, "pretrain", Dictated)

    def run(loss, weight, gradient, *overrides, devices=1, steps=1):
        ours = step_of(SGD, "data.batch_size=2", *overrides, devices=devices)
        batch = {"loss": np.float32(loss), "weight": np.float32(weight), "gradient": np.float32(gradient)}
        state = ours.initialise()
        embedding = state.params["embedding"]
        embedding["weight"] = jax.device_put(np.ones((256, 32), "f"), embedding["weight"].sharding)
        for _ in range(steps):
            state, metrics = ours.jitted(state, batch)
        return np.asarray(state.params["embedding"]["weight"][0]), metrics

    return run


@pytest.mark.parametrize(("weights", "mean"), [([1, 9], 2.8), ([4, 4], 2.0)])
def test_microbatches_count_by_their_tokens(dictated, weights, mean):
    gradient = np.outer([1, 3], np.ones(32))
    row, metrics = dictated([1, 3], weights, gradient, "step.microbatches=2", "optimizer.clip_norm=null")
    np.testing.assert_allclose(metrics["loss"], mean, rtol=1e-6)
    np.testing.assert_allclose(1 - row, mean, rtol=1e-6)


def test_clipping_takes_the_norm_over_all_shards(dictated):
    gradient = np.zeros((2, 32))
    gradient[:, 0], gradient[:, -1] = 3, 4
    row, metrics = dictated([0, 0], [1, 1], gradient, "mesh={fsdp: 2}", devices=2)
    np.testing.assert_allclose([metrics["grad_norm"], 1 - row[0], 1 - row[-1]], [5, 0.6, 0.8], rtol=1e-6)


def test_small_updates_add_up_under_bfloat16(dictated):
    row, _ = dictated([0, 0], [1, 1], np.full((2, 32), 1e-4), "step.precision=bf16", steps=100)
    np.testing.assert_allclose(row, 0.99, rtol=1e-5)


def test_a_batch_without_targets_changes_nothing(dictated):
    row, metrics = dictated([1, 1], [0, 0], np.ones((2, 32)))
    assert (metrics["loss"], row.min(), row.max()) == (0, 1, 1)


def test_a_non_finite_gradient_changes_nothing_and_the_state_is_donated():
    ours = step_of()
    batch = packed_batch(ours.config)
    state, _ = ours.jitted(ours.initialise(), batch)
    before = jax.tree.map(np.array, (state.params, state.opt_state))
    after, _ = ours.jitted(state, batch | {"weights": batch["weights"] + np.float32("inf")})
    assert_trees_equal((after.params, after.opt_state), before)
    assert (after.step, after.health.skipped) == (2, 1)
    assert all(array.is_deleted() for array in jax.tree.leaves(state.params))


def test_bfloat16_computes_in_16_bits_and_stays_near_float32():
    results = []
    for precision in ("f32", "bf16"):
        ours = step_of(f"step.precision={precision}", "mesh={fsdp: 2, tensor: 2}", devices=4)
        state, metrics = ours.jitted(ours.initialise(), packed_batch(ours.config))
        assert {array.dtype.name for array in jax.tree.leaves(state.params)} == {"float32"}
        results.append([metrics["loss"], metrics["grad_norm"]])
    assert results[0] != results[1]
    np.testing.assert_allclose(*results, rtol=0.01)


def test_more_remat_takes_less_memory():
    def scratch(remat):
        keys = ("model.layers=8", "data.seq_len=128", "step.scan=true", f"step.remat={remat}")
        return step_of(*keys).compile().memory_analysis().temp_size_in_bytes

    assert scratch("none") > 1.5 * scratch("dots") > 2 * scratch("full")


def test_no_device_keeps_every_layers_gathered_experts():
    model = (
        "model={family: mixtral, layers: 32, d_model: 64, heads: 2, mlp_dim: 256, experts: 8, vocab_size: 64}"
    )
    sharded = step_of(model, "data.seq_len=2", "step.scan=true", devices=8)
    all_experts = 32 * 8 * 3 * 64 * 256 * 4
    assert sharded.compile().memory_analysis().temp_size_in_bytes < all_experts / 2


def test_running_out_of_memory_is_explained():
    with (
        pytest.raises(InputError, match=r"Out of memory.*GiB of weights.*step.remat=full"),
        explaining_shortage(step_of()),
    ):
        jax.numpy.zeros(2**46).block_until_ready()
