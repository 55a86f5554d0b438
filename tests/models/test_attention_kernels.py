"""Each kernel against JAX's own attention. Pallas's run in its interpreter, and cuDNN's call on XLA."""

import functools

import jax
import numpy as np
import pytest
import scipy.special

from meshrun.configs.mesh import MeshConfig
from meshrun.models.context import ComputeOptions, Context
from meshrun.models.kernels.attention.blocks import classify, queries_and_keys
from meshrun.models.kernels.attention.dispatch import attend
from meshrun.models.kernels.attention.plain import MaskSpec
from meshrun.sharding.context_parallel import QueryShard, can_balance, per_shard
from meshrun.sharding.layout import Layout
from tests.support import assert_trees_close


def layout_of(**sizes):
    mesh = MeshConfig(fsdp=1, **sizes)
    return Layout.of(mesh, jax.devices()[: mesh.stated_devices])


def attention(kernel, q, k, v, segment_ids, mask_spec, sinks=None):
    """As a decoder calls it. `looped` is what `xla` means on an accelerator."""
    compute = ComputeOptions(platform="gpu") if kernel == "looped" else ComputeOptions(attention=kernel)
    context = Context(segment_ids, segment_ids, compute=compute)
    context = context.balanced() if mask_spec.causal and can_balance(q.shape[1]) else context
    q, k, v = map(context.as_laid_out, (q, k, v))
    return context.in_order(attend(q, k, v, context.segment_ids, mask_spec, context.compute, sinks))


@pytest.mark.parametrize(
    ("kernel", "length", "mask_spec", "mesh"),
    [
        ("reference", 7, MaskSpec(3), {}),
        ("xla", 300, MaskSpec(), {}),
        ("xla", 1536, MaskSpec(200), {"context": 3}),
        ("cudnn", 40, MaskSpec(9), {"tensor": 4}),
        ("cudnn", 40, MaskSpec(9), {"context": 2}),
        ("looped", 1100, MaskSpec(), {}),
        ("looped", 2052, MaskSpec(700), {"context": 2}),
        ("pallas", 500, MaskSpec(), {}),
        ("pallas", 197, MaskSpec(causal=False), {"context": 2}),
        ("pallas", 1032, MaskSpec(300), {"context": 2, "tensor": 2}),
        ("splash", 384, MaskSpec(), {}),
        ("splash", 1408, MaskSpec(), {}),
        ("splash", 768, MaskSpec(150), {"context": 3, "tensor": 2}),
        ("splash", 512, MaskSpec(causal=False), {"context": 2}),
    ],
    ids=str,
)
def test_outputs_and_gradients_match(kernel, length, mask_spec, mesh):
    rng = np.random.default_rng(length)
    q, k, v, cotangent = (rng.normal(size=(2, length, heads, 8)).astype(np.float32) for heads in (4, 2, 2, 4))
    segment_ids = 1 + (rng.random((2, length)) < 2 / length).cumsum(1, dtype=np.int32)
    same = (segment_ids[:, :, None] == segment_ids[:, None, :])[:, None]

    def ours(q, k, v):
        with layout_of(**mesh).tracing():
            return attention(kernel, q, k, v, jax.numpy.asarray(segment_ids), mask_spec)

    def theirs(q, k, v):
        reach = mask_spec.window and (mask_spec.window - 1, 0)
        return jax.nn.dot_product_attention(
            q, k, v, mask=same, scale=1, is_causal=mask_spec.causal, local_window_size=reach
        )

    def with_gradients(function, *inputs):
        out, backward = jax.vjp(function, *inputs)
        return out, backward(cotangent)

    inputs = jax.device_put((q, k, v), layout_of(**mesh).sharding())
    run = jax.jit(with_gradients, static_argnums=0)
    assert_trees_close(run(ours, *inputs), run(theirs, q, k, v), atol=5e-5)


def by_numpy(q, k, v, sinks, segment_ids, mask_spec, cotangent):
    """The result and its four gradients, in float64. The sink is one more key, whose value is zero."""
    group, distance = q.shape[2] // k.shape[2], np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    q, k, v = (np.float64(x) for x in (q, k.repeat(group, 2), v.repeat(group, 2)))
    mask = ((distance >= 0) | (not mask_spec.causal)) & (distance < (mask_spec.window or np.inf))
    mask = mask & (segment_ids[:, None, :, None] == segment_ids[:, None, None])
    einsum = functools.partial(np.einsum, optimize=True)
    scores, slope = einsum("bqhd,bkhd->bhqk", q, k), 1
    if cap := mask_spec.cap:
        scores, slope = cap * np.tanh(scores / cap), np.cosh(scores / cap) ** -2
    sink_column = np.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1))
    weights = scipy.special.softmax(np.concatenate([np.where(mask, scores, -np.inf), sink_column], -1), -1)
    d_weights = np.pad(einsum("bqhd,bkhd->bhqk", cotangent, v), [(0, 0)] * 3 + [(0, 1)])
    d_logits = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
    weights, d_scores = weights[..., :-1], d_logits[..., :-1] * slope
    out, dq = (einsum("bhqk,bkhd->bqhd", *pair) for pair in ((weights, v), (d_scores, k)))
    dk, dv = (
        einsum("bhqk,bqhd->bkhd", a, b).reshape(*b.shape[:2], -1, group, b.shape[3]).sum(3)
        for a, b in ((d_scores, q), (weights, cotangent))
    )
    return out, (dq, dk, dv, d_logits[..., -1].sum((0, 2)))


def integration(*case):
    return pytest.param(*case, marks=pytest.mark.integration)


@pytest.mark.parametrize(
    ("kernel", "length", "widths", "mask_spec", "mesh"),
    [
        ("reference", 7, (12, 8), MaskSpec(3, cap=2.0), {"context": 2}),
        ("xla", 300, (8, 12), MaskSpec(100), {"data": 2, "tensor": 4}),
        ("looped", 600, (12, 8), MaskSpec(200), {}),
        ("pallas", 200, (48, 8), MaskSpec(90), {}),
        ("splash", 128, (12, 8), MaskSpec(90), {}),
        # Three shards don't divide the rows, so each does the same work, and the gradient must not triple.
        integration("xla", 20, (12, 8), MaskSpec(), {"data": 3, "context": 2}),
        integration("xla", 260, (12, 8), MaskSpec(), {"stage": 2, "data": 2, "context": 2}),
        integration("cudnn", 40, (12, 8), MaskSpec(9), {"tensor": 2}),
        integration("looped", 260, (8, 12), MaskSpec(cap=2.0), {"stage": 2, "context": 2, "tensor": 2}),
        integration("pallas", 300, (192, 128), MaskSpec(), {"stage": 2, "context": 2, "tensor": 2}),
        integration("pallas", 131, (8, 72), MaskSpec(causal=False, cap=2.0), {"data": 2, "context": 2}),
        integration("splash", 512, (192, 128), MaskSpec(150), {"stage": 2, "context": 2, "tensor": 2}),
        pytest.param("splash", 1408, (8, 12), MaskSpec(cap=2.0), {}, marks=pytest.mark.slow),
        pytest.param("xla", 1100, (12, 8), MaskSpec(), {"context": 2}, marks=pytest.mark.slow),
        pytest.param("pallas", 140, (512, 512), MaskSpec(50), {}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_sinks_and_values_of_their_own_width_match_numpy(kernel, length, widths, mask_spec, mesh):
    """Each stage has inputs and sinks of its own, under a `vmap` as in the pipeline."""
    rng, stages, (width, value_width) = np.random.default_rng(length), mesh.get("stage", 1), widths
    q, k, v, cotangent = (
        rng.standard_normal((stages, 2, length, *head), np.float32)
        for head in ((4, width), (2, width), (2, value_width), (4, value_width))
    )
    inputs = q * width**-0.5, k, v, np.float32([-2, 0, 3, 6]) + rng.standard_normal((stages, 4), np.float32)
    segment_ids = 1 + (rng.random((2, length)) < 2 / length).cumsum(1, dtype=np.int32)

    def one_stage(q, k, v, sinks):
        return attention(kernel, q, k, v, jax.numpy.asarray(segment_ids), mask_spec, sinks)

    @jax.jit
    def ours(*inputs):
        with layout_of(**mesh).tracing():
            out, backward = jax.vjp(
                jax.vmap(one_stage, spmd_axis_name="stage" if stages > 1 else None), *inputs
            )
            return out, backward(cotangent)

    theirs = [
        by_numpy(*(x[stage] for x in inputs), segment_ids, mask_spec, cotangent[stage])
        for stage in range(stages)
    ]
    assert_trees_close(
        ours(*jax.device_put(inputs, layout_of(**mesh).sharding())),
        jax.tree.map(lambda *each: np.stack(each), *theirs),
        rtol=2e-5,
        atol=5e-5,
    )


def test_cudnn_hands_on_what_it_cannot_take():
    """With one document, as here, it would otherwise run itself."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 16, 2, 8), np.float32)
    segment_ids = np.ones((1, 16), np.int32)
    for values, sinks in (v[..., :4], None), (v, np.float32([1, 3])):
        ours = jax.jit(attention, static_argnums=(0, 5))(
            "cudnn", q, k, values, segment_ids, MaskSpec(), sinks
        )
        logits = np.full(2, -np.inf) if sinks is None else sinks
        theirs, _ = by_numpy(q, k, values, logits, segment_ids, MaskSpec(), values)
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    "mask_spec", [MaskSpec(), MaskSpec(window=150, cap=50.0), MaskSpec(causal=False)], ids=str
)
def test_splash_lowers_for_a_tpu(mask_spec):
    """As far as JAX goes without libtpu. The interpreter accepts operations that this refuses."""

    def total(q, segment_ids):
        with layout_of(context=2).tracing():
            return attend(
                q, q, q, segment_ids, mask_spec, ComputeOptions(attention="splash", platform="tpu")
            ).sum()

    everywhere = layout_of(context=2).sharding()
    q = jax.ShapeDtypeStruct((1, 512, 2, 128), "bfloat16", sharding=everywhere)
    segment_ids = jax.ShapeDtypeStruct((1, 512), "int32", sharding=everywhere)
    lowered = jax.jit(jax.grad(total)).trace(q, segment_ids).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("tpu_custom_call") == 2


def test_context_shards_have_equal_work_under_the_causal_mask():
    shares = []

    def record(q, k, v, segment_ids, query_shard, sinks):
        shares.append(query_shard.indices)
        return q

    x = jax.ShapeDtypeStruct((1, 64, 1, 8), "float32")
    with layout_of(context=4).tracing():
        jax.eval_shape(lambda x: per_shard(record, x, x, x, np.ones((1, 64), np.int32), True), x)
    assert (shares[0] + 1).sum(1).tolist() == [64 * 65 / 2 / 4] * 4


@pytest.mark.parametrize(("kernel", "part"), [("pallas", 128), ("splash", 128), ("looped", 512)])
def test_blocks_between_documents_and_behind_the_causal_mask_are_never_read(kernel, part):
    """A masked block that was computed would spread its NaN, as zero times NaN."""
    segment_ids = np.repeat(np.int32([[1, 2, 2, 3]]), part, axis=1)
    x = np.where(segment_ids == 2, 1, np.nan).astype(np.float32)[..., None, None].repeat(8, -1)

    @jax.jit
    def run(x):
        with layout_of(context=2).tracing():
            out, back = jax.vjp(
                lambda *qkv: attention(kernel, *qkv, jax.numpy.asarray(segment_ids), MaskSpec()), x, x, x
            )
            return out, *back(x)

    for result in run(jax.device_put(x, layout_of(context=2).sharding())):
        assert np.isfinite(np.asarray(result)[segment_ids == 2]).all()


@pytest.mark.parametrize(
    "mask_spec", [MaskSpec(), MaskSpec(5), MaskSpec(5, causal=False), MaskSpec(causal=False)], ids=str
)
def test_blocks_are_classified_safely_whatever_the_segments(mask_spec):
    rng, index = np.random.default_rng(0), np.arange(24)
    segment_ids = np.concatenate([(rng.random((40, 24)) < 0.1).cumsum(1) % n for n in (2, 3, 99)])
    some, every = classify(*queries_and_keys(segment_ids, QueryShard.whole(24)), (4, 2), mask_spec)
    distance = index[:, None] - index
    near = ((distance >= 0) | (not mask_spec.causal)) & (distance < (mask_spec.window or 99))
    mask = (near & (segment_ids[:, :, None] == segment_ids[:, None])).reshape(-1, 6, 4, 12, 2)
    assert (mask.any((2, 4)) <= some).all()
    np.testing.assert_array_equal(every, mask.all((2, 4)))


@pytest.mark.parametrize("kernel", ["pallas", "looped", "cudnn"])
def test_one_document_with_capped_scores_or_a_window_matches_the_reference(kernel):
    mask_spec, segment_ids = (
        MaskSpec(40) if kernel == "cudnn" else MaskSpec(cap=2.0),
        jax.numpy.ones((1, 300), np.int32),
    )
    qkv = np.random.default_rng(0).normal(size=(3, 1, 300, 2, 8)).astype(np.float32)
    ours, theirs = (
        jax.jit(
            jax.value_and_grad(
                lambda qkv, name=name: (attention(name, *qkv, segment_ids, mask_spec) ** 2).mean()
            )
        )(qkv)
        for name in (kernel, "reference")
    )
    assert_trees_close(ours, theirs, rtol=1e-4, atol=1e-8)
