"""Each kernel against a loop over the groups. Pallas's run in its interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshrun.diagnostics.hlo import parse
from meshrun.diagnostics.matmuls import find_matmuls
from meshrun.models.context import ComputeOptions
from meshrun.models.kernels.grouped_matmul import grouped_matmul
from meshrun.sharding.routing import Routing, queue_up


def errors(compute, sizes, inputs, outputs, spare):
    rng, used = np.random.default_rng(inputs), sum(sizes)
    x, weights = rng.normal(size=(used, inputs)), rng.normal(size=(len(sizes), inputs, outputs))
    d_out, group = rng.normal(size=(used, outputs)), np.repeat(np.arange(len(sizes)), sizes)
    expected = (
        np.einsum("ri,rio->ro", x, weights[group]),
        np.einsum("ro,rio->ri", d_out, weights[group]),
        np.stack([x[group == each].T @ d_out[group == each] for each in range(len(sizes))]),
    )

    def poisoned(rows):
        return jnp.pad(rows.astype(compute.dtype), [(0, spare), (0, 0)], constant_values=np.nan)

    @jax.jit
    def run(x, weights, d_out, sizes):
        out, back = jax.vjp(lambda *xw: grouped_matmul(*xw, sizes, compute, 0), poisoned(x), weights)
        dx, d_weights = back(poisoned(d_out))
        return out[:used], dx[:used], d_weights

    actual = run(x, weights.astype(compute.dtype), d_out, np.int32(sizes))
    return [
        np.linalg.norm(np.float64(a) - b) / np.linalg.norm(b) for a, b in zip(actual, expected, strict=True)
    ]


@pytest.mark.parametrize(
    ("kernel", "sizes", "inputs", "outputs", "spare"),
    [
        ("xla", [5, 0, 9], 8, 12, 3),
        ("xla", [449, 0, 1, 256, 130, 0], 8, 12, 50),
        ("xla", [0, 0, 1100], 12, 8, 0),
        ("xla", [1, 2, 0, 0, 1, 0, 0, 0, 0, 1], 8, 16, 0),
        ("pallas", [130, 0, 1, 256, 0], 72, 300, 50),
        ("pallas", [0, 0, 1100], 32, 8, 0),
        ("pallas", [1, 1, 0, 0, 1, 0, 0, 0, 0, 1], 8, 16, 0),
        ("megablox", [130, 0, 1, 256, 0], 72, 300, 50),
    ],
    ids=str,
)
def test_results_and_gradients_ignore_the_rows_of_no_group(kernel, sizes, inputs, outputs, spare):
    assert np.max(errors(ComputeOptions(grouped_matmul=kernel), sizes, inputs, outputs, spare)) < 1e-5


@pytest.mark.parametrize(
    ("kernel", "precision", "most"),
    [("pallas", "fp8", 0.06), ("pallas", "int8", 0.02), ("xla", "int8", 0.02)],
)
def test_quantised_groups_are_coarse_but_close(kernel, precision, most):
    found = errors(ComputeOptions(jnp.bfloat16, precision, grouped_matmul=kernel), [70, 0, 30], 64, 48, 5)
    assert most / 4 < found[0] <= np.max(found) < most


def test_accelerators_keep_the_ragged_dot():
    assert np.max(errors(ComputeOptions(platform="tpu"), [5, 0, 9], 8, 12, 3)) < 1e-5


def test_a_tall_group_is_summed_in_float32():
    """Rounding two operands and a result gives 0.003. Rounding after each of the 80 tiles would give 0.01."""
    assert np.max(errors(ComputeOptions(jnp.bfloat16), [20_000, 0, 7], 8, 12, 5)) < 0.004


def gradients(x, weights, sizes):
    def loss(x, weights):
        return (grouped_matmul(x, weights, sizes, ComputeOptions(), len(x)) ** 2).sum() / 2

    return jax.grad(jax.checkpoint(loss), (0, 1))(x, weights)


def test_each_item_of_a_vmap_has_its_own_groups():
    rng, sizes = np.random.default_rng(0), np.int32([[3, 0, 17], [0, 20, 0], [0, 0, 0]])
    x, weights = rng.normal(size=(3, 20, 4)), rng.normal(size=(3, 3, 4, 5))
    _, d_weights = jax.jit(jax.vmap(gradients))(x, weights, sizes)
    for item, group in np.ndindex(3, 3):
        rows = np.split(x[item], sizes[item].cumsum())[group]
        np.testing.assert_allclose(d_weights[item, group], rows.T @ rows @ weights[item, group], atol=1e-4)


def test_the_cpu_counts_and_holds_only_the_real_rows():
    x, weights = np.zeros((1000, 16), np.float32), np.zeros((50, 16, 24), np.float32)
    compiled = jax.jit(gradients).lower(x, weights, np.full(50, 20)).compile()
    assert find_matmuls(parse(compiled.as_text())).total() == pytest.approx(3 * 2 * x.size * 24, rel=1e-3)
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (x.nbytes + weights.nbytes)


@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_routing_queues_in_order_and_sums_in_float32(platform, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **branches: branches[platform]())
    turns, sizes = queue_up(jnp.array([[2, 0, 3], [2, 5, 0], [3, 2, 2]]), 3)
    assert (turns.tolist(), sizes.tolist()) == ([[0, 0, 0], [1, 0, 1], [0, 2, 3]], [2, 0, 4])
    routing = Routing.to(jnp.array([[0, 1, 2], [5, 4, 9]]), 5)
    rows = jnp.array([[256], [1], [1], [np.nan], [7]], jnp.bfloat16)
    assert routing.combine(rows).tolist() == [[258], [7]]
