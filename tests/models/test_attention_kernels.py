"""Each kernel against JAX's own attention. Pallas's run in its interpreter, and cuDNN's call on XLA."""

import jax
import numpy as np
import pytest

from meshrun.configs.mesh import MeshConfig
from meshrun.models.context import Compute, Context
from meshrun.models.kernels.attention import attend
from meshrun.models.kernels.blocks import classify, queries_and_keys
from meshrun.models.kernels.plain_attention import Rule
from meshrun.sharding.attention import Share, can_balance, per_shard
from meshrun.sharding.layout import Layout
from tests.support import assert_trees_close


def layout_of(**sizes):
    mesh = MeshConfig(fsdp=1, **sizes)
    return Layout.of(mesh, jax.devices()[: mesh.stated_devices])


def attention(kernel, q, k, v, segments, rule):
    """As a decoder calls it. `looped` is what `xla` means on an accelerator."""
    compute = Compute(platform="gpu") if kernel == "looped" else Compute(attention=kernel)
    context = Context(segments, segments, compute=compute)
    context = context.balanced() if rule.causal and can_balance(q.shape[1]) else context
    q, k, v = map(context.as_laid_out, (q, k, v))
    return context.in_order(attend(q, k, v, context.segments, rule, context.compute))


@pytest.mark.parametrize(
    ("kernel", "length", "rule", "mesh"),
    [
        ("reference", 7, Rule(3), {}),
        ("xla", 300, Rule(), {}),
        ("xla", 1536, Rule(200), {"context": 3}),
        ("cudnn", 40, Rule(9), {"tensor": 4}),
        ("cudnn", 40, Rule(9), {"context": 2}),
        ("looped", 1100, Rule(), {}),
        ("looped", 2052, Rule(700), {"context": 2}),
        ("pallas", 500, Rule(), {}),
        ("pallas", 197, Rule(causal=False), {"context": 2}),
        ("pallas", 1032, Rule(300), {"context": 2, "tensor": 2}),
        ("splash", 384, Rule(), {}),
        ("splash", 1408, Rule(), {}),
        ("splash", 768, Rule(150), {"context": 3, "tensor": 2}),
        ("splash", 512, Rule(causal=False), {"context": 2}),
    ],
    ids=str,
)
def test_outputs_and_gradients_match(kernel, length, rule, mesh):
    rng = np.random.default_rng(length)
    q, k, v, cotangent = (rng.normal(size=(2, length, heads, 8)).astype(np.float32) for heads in (4, 2, 2, 4))
    segments = 1 + (rng.random((2, length)) < 2 / length).cumsum(1, dtype=np.int32)
    same = (segments[:, :, None] == segments[:, None, :])[:, None]

    def ours(q, k, v):
        with layout_of(**mesh).tracing():
            return attention(kernel, q, k, v, jax.numpy.asarray(segments), rule)

    def theirs(q, k, v):
        reach = rule.window and (rule.window - 1, 0)
        return jax.nn.dot_product_attention(
            q, k, v, mask=same, scale=1, is_causal=rule.causal, local_window_size=reach
        )

    def with_gradients(function, *inputs):
        out, backward = jax.vjp(function, *inputs)
        return out, backward(cotangent)

    inputs = jax.device_put((q, k, v), layout_of(**mesh).sharding())
    run = jax.jit(with_gradients, static_argnums=0)
    assert_trees_close(run(ours, *inputs), run(theirs, q, k, v), atol=5e-5)


@pytest.mark.parametrize("rule", [Rule(), Rule(window=150, cap=50.0), Rule(causal=False)], ids=str)
def test_splash_lowers_for_a_tpu(rule):
    """As far as JAX goes without libtpu. The interpreter accepts operations that this refuses."""

    def total(q, segments):
        with layout_of(context=2).tracing():
            return attend(q, q, q, segments, rule, Compute(attention="splash", platform="tpu")).sum()

    everywhere = layout_of(context=2).sharding()
    q = jax.ShapeDtypeStruct((1, 512, 2, 128), "bfloat16", sharding=everywhere)
    segments = jax.ShapeDtypeStruct((1, 512), "int32", sharding=everywhere)
    lowered = jax.jit(jax.grad(total)).trace(q, segments).lower(lowering_platforms=("tpu",))
    assert lowered.as_text().count("tpu_custom_call") == 2


def test_context_shards_have_equal_work_under_the_causal_mask():
    shares = []

    def record(q, k, v, segments, share):
        shares.append(share.indices)
        return q

    x = jax.ShapeDtypeStruct((1, 64, 1, 8), "float32")
    with layout_of(context=4).tracing():
        jax.eval_shape(lambda x: per_shard(record, x, x, x, np.ones((1, 64), np.int32), True), x)
    assert (shares[0] + 1).sum(1).tolist() == [64 * 65 / 2 / 4] * 4


@pytest.mark.parametrize(("kernel", "part"), [("pallas", 128), ("splash", 128), ("looped", 512)])
def test_blocks_between_documents_and_behind_the_causal_mask_are_never_read(kernel, part):
    """A masked block that was computed would spread its NaN, as zero times NaN."""
    segments = np.repeat(np.int32([[1, 2, 2, 3]]), part, axis=1)
    x = np.where(segments == 2, 1, np.nan).astype(np.float32)[..., None, None].repeat(8, -1)

    @jax.jit
    def run(x):
        with layout_of(context=2).tracing():
            out, back = jax.vjp(
                lambda *qkv: attention(kernel, *qkv, jax.numpy.asarray(segments), Rule()), x, x, x
            )
            return out, *back(x)

    for result in run(jax.device_put(x, layout_of(context=2).sharding())):
        assert np.isfinite(np.asarray(result)[segments == 2]).all()


@pytest.mark.parametrize("rule", [Rule(), Rule(5), Rule(5, causal=False), Rule(causal=False)], ids=str)
def test_blocks_are_classified_safely_whatever_the_segments(rule):
    rng, index = np.random.default_rng(0), np.arange(24)
    segments = np.concatenate([(rng.random((40, 24)) < 0.1).cumsum(1) % n for n in (2, 3, 99)])
    some, every = classify(*queries_and_keys(segments, Share.whole(24)), (4, 2), rule)
    distance = index[:, None] - index
    near = ((distance >= 0) | (not rule.causal)) & (distance < (rule.window or 99))
    mask = (near & (segments[:, :, None] == segments[:, None])).reshape(-1, 6, 4, 12, 2)
    assert (mask.any((2, 4)) <= some).all()
    np.testing.assert_array_equal(every, mask.all((2, 4)))


@pytest.mark.parametrize("kernel", ["pallas", "looped", "cudnn"])
def test_one_document_with_capped_scores_or_a_window_matches_the_reference(kernel):
    rule, segments = Rule(40) if kernel == "cudnn" else Rule(cap=2.0), jax.numpy.ones((1, 300), np.int32)
    qkv = np.random.default_rng(0).normal(size=(3, 1, 300, 2, 8)).astype(np.float32)
    ours, theirs = (
        jax.jit(
            jax.value_and_grad(lambda qkv, name=name: (attention(name, *qkv, segments, rule) ** 2).mean())
        )(qkv)
        for name in (kernel, "reference")
    )
    assert_trees_close(ours, theirs, rtol=1e-4, atol=1e-8)
