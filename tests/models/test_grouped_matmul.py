"""Each kernel against a loop over the groups. Pallas's run in its interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshrun.models.context import ComputeOptions
from meshrun.models.kernels.grouped_matmul import grouped_matmul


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
