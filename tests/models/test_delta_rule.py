"""The gated delta rule and its convolution against their definitions, a token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from meshrun.configs.mesh import MeshConfig
from meshrun.models.kernels.convolution import causal_convolution
from meshrun.models.kernels.delta_rule import gated_delta_rule
from meshrun.sharding.layout import Layout

integration = pytest.mark.integration


def rows_of(length, *documents):
    """Segment ids from the lengths of each row's documents. The ids recur, as only a change matters."""
    rows = [np.repeat(np.arange(len(sizes)) % 2 + 1, sizes) for sizes in documents]
    return np.stack([np.pad(row, (0, length - len(row))) for row in rows]).astype(np.int32)


def rule_inputs(batch, length, heads=(2, 4), rates=(0.001, 0.05, 1, 100)) -> list:
    """q, k, v, log_decay, strength and state. The heads decay at each of the rates in turn."""
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, batch, length, heads[0], 8))
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
    v, state = rng.normal(size=(batch, length, heads[1], 6)), rng.normal(size=(batch, heads[1], 8, 6))
    decay, strength = rng.uniform(size=(2, batch, length, heads[1]))
    return [
        np.asarray(x, np.float32)
        for x in (q, k, v, -(decay**4) * np.resize(rates, heads[1]), strength, state)
    ]


def convolution_inputs(batch, length, width=4):
    rng = np.random.default_rng(0)
    return [
        rng.normal(size=s).astype("f") for s in [(batch, length, 12), (12, width), (batch, width - 1, 12)]
    ]


def rule_by_token(q, k, v, log_decay, strength, segment_ids, state):
    def token(carry, inputs):
        (before, document), (q, k, v, g, beta, segment) = carry, inputs
        state = jnp.where(segment == document, jnp.exp(g) * before, 0)
        state += jnp.outer(k, beta * (v - k @ state))
        return (jnp.where(segment == 0, before, state), segment), q @ state

    def head(state, *inputs):
        (state, _), out = jax.lax.scan(token, (state, inputs[-1][0]), inputs)
        return out, state

    q, k = (jnp.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    row = jax.vmap(head, (0, 1, 1, 1, 1, 1, None), (1, 0))
    return jax.vmap(row)(state, q, k, v, log_decay, strength, segment_ids)


def convolution_by_token(x, weight, segment_ids, history):
    def token(carry, inputs):
        (before, document), (x, segment) = carry, inputs
        window = jnp.vstack([jnp.where(segment == document, before, 0), x])
        return (jnp.where(segment == 0, before, window[1:]), segment), (window * weight.T).sum(0)

    def row(history, x, segment_ids):
        (history, _), y = jax.lax.scan(token, (history, segment_ids[0]), (x, segment_ids))
        return y, history

    return jax.vmap(row)(history, x, segment_ids)


def results_and_gradients(kernel, inputs, segment_ids):
    def real_results(*inputs):
        out, state = kernel(*inputs[:-1], segment_ids, inputs[-1])
        real = np.expand_dims(segment_ids != 0, tuple(range(segment_ids.ndim, out.ndim)))
        return jnp.where(real, out, 0), state

    def both(*inputs):
        results, pull_back = jax.vjp(real_results, *inputs)
        rng = np.random.default_rng(1)
        return *results, *pull_back(tuple(jnp.asarray(rng.normal(size=x.shape), x.dtype) for x in results))

    return jax.jit(both)(*inputs)


def assert_close(actual, expected, tolerance=1e-5):
    for place, pair in enumerate(zip(actual, expected, strict=True)):
        a, b = (np.asarray(x, np.float32) for x in pair)
        bound = tolerance * np.abs(b).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=bound, equal_nan=False, err_msg=f"array {place}")


def assert_follows(kernel, reference, inputs, segment_ids, tolerance=1e-5):
    actual = results_and_gradients(kernel, inputs, segment_ids)
    wide = [np.asarray(x, np.float32) for x in inputs]
    assert_close(actual, results_and_gradients(reference, wide, segment_ids), tolerance)
    return actual


PACKED = rows_of(150, [150], [3, 1, 1, 59, 64, 2], [70, 79, 1], [])
ROWS = [PACKED, rows_of(1, [1], []), pytest.param(rows_of(5, [2], [4, 1]), marks=integration)]


@pytest.mark.parametrize("segment_ids", ROWS)
def test_the_rule_follows_its_definition(segment_ids):
    inputs = rule_inputs(*segment_ids.shape)
    state = assert_follows(gated_delta_rule, rule_by_token, inputs, segment_ids)[1]
    empty = ~segment_ids.any(1)
    np.testing.assert_array_equal(np.asarray(state)[empty], inputs[-1][empty])


@pytest.mark.parametrize("segment_ids", ROWS)
@pytest.mark.parametrize("width", [4, pytest.param(1, marks=integration)])
def test_the_convolution_follows_its_definition(segment_ids, width):
    inputs = convolution_inputs(*segment_ids.shape, width=width)
    assert_follows(causal_convolution, convolution_by_token, inputs, segment_ids)


def test_packed_documents_equal_each_alone():
    *inputs, _ = rule_inputs(1, 140, rates=(0, 0.001, 0.01, 0.05))
    rule = jax.jit(gated_delta_rule)
    packed, _ = rule(*inputs, rows_of(140, [70, 70]))
    alone, _ = rule(*(x.reshape(2, 70, *x.shape[2:]) for x in inputs), rows_of(70, [70], [70]))
    assert_close([packed.reshape(alone.shape)], [alone])

    edited = [np.concatenate([x[:, :70] * 0.7, x[:, 70:]], 1) for x in inputs]
    np.testing.assert_array_equal(rule(*edited, rows_of(140, [70, 70]))[0][:, 70:], packed[:, 70:])


def test_a_fast_decay_s_tiny_gradient_is_not_noise():
    """Adam would scale the noise up to whole steps."""
    inputs = rule_inputs(*PACKED.shape)
    inputs[3] = np.full_like(inputs[3], -20)
    assert_follows(gated_delta_rule, rule_by_token, inputs, PACKED)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_it_lowers_to_plain_operations(platform):
    gradients = jax.grad(lambda x: gated_delta_rule(*x, segment_ids=PACKED)[0].sum())
    traced = jax.jit(gradients).trace(rule_inputs(*PACKED.shape)[:-1])
    assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("rate", [0, 1e4])
def test_one_key_written_again_and_again_at_full_strength(rate):
    q, k, v, log_decay, strength, state = rule_inputs(*PACKED.shape, rates=[rate])
    inputs = q, np.broadcast_to(k[:, :1], k.shape), v, log_decay, 1 - strength / 1000, state
    assert_follows(gated_delta_rule, rule_by_token, inputs, PACKED)


@integration
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2e-2), (jnp.float16, 3e-3)])
def test_narrow_types(dtype, tolerance):
    inputs = rule_inputs(*PACKED.shape)
    inputs[:3] = (x.astype(dtype) for x in inputs[:3])
    out, state, *_ = assert_follows(gated_delta_rule, rule_by_token, inputs, PACKED, tolerance)
    assert (out.dtype, state.dtype) == (dtype, jnp.float32)


def mesh_of(**sizes):
    mesh = MeshConfig(**{"fsdp": 1} | sizes)
    return jax.set_mesh(Layout.of(mesh, jax.devices()[: mesh.stated_devices]).mesh)


@pytest.mark.parametrize(
    ("sizes", "heads", "length"),
    [
        ({"fsdp": 2, "tensor": 2, "context": 2}, (2, 8), 140),
        pytest.param({"data": 2, "tensor": 4}, (3, 6), 20, marks=integration),
        pytest.param({"context": 8}, (1, 2), 16, marks=integration),
        pytest.param({"expert": 2, "context": 3}, (3, 6), 20, marks=integration),
        pytest.param({"tensor": 2, "context": 2}, (1, 2), 1, marks=integration),
    ],
    ids=str,
)
def test_on_a_mesh(sizes, heads, length):
    segment_ids = rows_of(length, [length], [length // 2 + 1, length // 4])
    for kernel, reference, inputs in [
        (gated_delta_rule, rule_by_token, rule_inputs(2, length, heads)),
        (causal_convolution, convolution_by_token, convolution_inputs(2, length)),
    ]:
        with mesh_of(**sizes):
            actual = results_and_gradients(kernel, inputs, segment_ids)
        assert_close(actual, results_and_gradients(reference, inputs, segment_ids))


@integration
def test_in_a_pipeline_s_stages():
    segment_ids = np.stack([rows_of(72, [30, 42]), rows_of(72, [69])])
    policy = jax.checkpoint_policies.save_only_these_names("attention")
    for kernel, reference, inputs in [
        (gated_delta_rule, rule_by_token, rule_inputs(1, 72)),
        (causal_convolution, convolution_by_token, convolution_inputs(1, 72)),
    ]:
        inputs = [np.stack([x, x / 2]) for x in inputs]
        staged = jax.vmap(jax.checkpoint(kernel, policy=policy), spmd_axis_name="stage")
        with mesh_of(stage=2, tensor=2, context=2):
            actual = results_and_gradients(staged, inputs, segment_ids)
        assert_close(actual, results_and_gradients(jax.vmap(reference), inputs, segment_ids))
