import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

from meshrun.configs.families.mixtral import MixtralConfig
from meshrun.models.context import Context
from meshrun.models.layers.experts import Experts
from meshrun.planner.counts import flops_per_token
from tests.support import assert_trees_close, packed_batch, random_weights, step_of

SHAPE = {"layers": 1, "d_model": 8, "mlp_dim": 12, "experts": 4, "init_std": 0.5}


def token_by_token(layer, x, real, capacity):
    """The layer, and each row's balance and z losses, in loops."""
    router, gate, up, down = (
        np.float64(w[...]) for w in (layer.router.weight, layer.gate, layer.up, layer.down)
    )
    out, balance, size = np.zeros(x.shape), [], []
    for row, tokens in enumerate(x):
        taken, logits = np.zeros(4), tokens[real[row]] @ router.T
        for place, token in enumerate(tokens[real[row]]):
            best = np.argsort(-logits[place])[:2]
            for expert, share in zip(best, scipy.special.softmax(logits[place, best]), strict=True):
                taken[expert] += 1
                if taken[expert] <= capacity:
                    hidden = (
                        (token @ gate[expert])
                        * scipy.special.expit(token @ gate[expert])
                        * (token @ up[expert])
                    )
                    out[row, place] += share * hidden @ down[expert]
        balance.append(4 * (taken / taken.sum()) @ scipy.special.softmax(logits, -1).mean(0))
        size.append((scipy.special.logsumexp(logits, -1) ** 2).mean())
    return out, balance, size


@pytest.mark.parametrize(("factor", "capacity"), [(None, np.inf), (0.6, 3)])
def test_routing_matches_a_loop_over_tokens(factor, capacity):
    config = MixtralConfig(**SHAPE, expert_capacity=factor, balance_loss=1, router_z_loss=1)
    layer = Experts(config, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(3, 10, 8)).astype(np.float32)
    x[1] = x[1, 0]  # Every token of this row wants the same two experts.
    real = np.arange(10) < np.array([[10], [10], [6]])
    out, report = jax.jit(lambda layer: layer(jnp.asarray(x), Context(None, real.astype(np.int32))))(layer)
    expected, balance, size = token_by_token(layer, x, real, capacity)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    np.testing.assert_allclose([report["balance_loss"], report["router_z_loss"]], [balance, size], rtol=1e-5)
    assert sorted(report["expert_load"][1].tolist()) == [0, 0, 0.5, 0.5]
    if factor:
        np.testing.assert_allclose(report["dropped"][1], 0.7)


@pytest.mark.parametrize(
    ("keys", "devices"), [((), 1), (("step.microbatches=4", "mesh={expert: 2, context: 2}"), 4)]
)
def test_a_uniform_router_costs_just_the_coefficient(keys, devices):
    ours = step_of("model.family=mixtral", "model.experts_per_token=1", *keys, devices=devices)
    state = ours.initialise()
    state.params["stack"]["block"]["mlp"]["router"]["weight"] *= 0
    loss, gradients = ours.model.jit(ours.objective.gradients)(state.params, packed_batch(ours.config), 0)
    np.testing.assert_allclose(loss.metrics["balance_loss"] / loss.weight, 0.01, rtol=1e-6)
    # With one expert a token, only the router's own losses reach it.
    assert np.abs(gradients["stack"]["block"]["mlp"]["router"]["weight"]).max() > 1e-5


@pytest.mark.parametrize(
    "mesh", ["{expert: 4, tensor: 2}", pytest.param("{stage: 2, expert: 4}", marks=pytest.mark.integration)]
)
def test_no_token_is_dropped_when_all_choose_the_same_experts(mesh):
    """They are on one shard, which takes three rounds of the all-to-all to get them."""
    keys = ["model.family=mixtral", "model.experts=8", "step.remat=full"]
    plain, sharded = step_of(*keys), step_of(*keys, f"mesh={mesh}", "step.interleave=1", devices=8)
    params, batch = random_weights(plain)[0], packed_batch(plain.config)
    params["stack"]["block"]["mlp"]["router"]["weight"] *= 0
    expected, actual = (
        jax.device_get(
            p.model.jit(p.objective.gradients)(jax.device_put(params, p.model.layout.sharding()), batch, 0)
        )
        for p in (plain, sharded)
    )
    assert np.count_nonzero(expected[0].metrics["expert_load"]) == 2
    assert_trees_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_only_active_experts_count_towards_utilisation():
    def flops(active):
        return flops_per_token(
            MixtralConfig(layers=1, d_model=8, mlp_dim=125, vocab_size=9, experts_per_token=active), 16
        )

    assert flops(8) - flops(2) == 6 * 6 * (3 * 8 * 125)
