"""Each kernel against JAX's own attention. Splash runs in interpret mode, and cuDNN's call on XLA."""

import jax
import numpy as np
import pytest

from meshrun.configs.mesh import MeshConfig
from meshrun.models.context import Compute
from meshrun.models.kernels.attention import attend
from meshrun.models.kernels.plain_attention import Rule
from meshrun.sharding.attention import per_shard
from meshrun.sharding.layout import Layout
from tests.support import assert_trees_close


def layout_of(**sizes):
    mesh = MeshConfig(fsdp=1, **sizes)
    return Layout.of(mesh, jax.devices()[: mesh.stated_devices])


@pytest.mark.parametrize(
    ("kernel", "length", "rule", "mesh"),
    [
        ("reference", 7, Rule(3), {}),
        ("xla", 300, Rule(), {}),
        ("xla", 1536, Rule(200), {"context": 3}),
        ("cudnn", 40, Rule(9), {"tensor": 4}),
        ("cudnn", 40, Rule(9), {"context": 2}),
        ("splash", 384, Rule(), {}),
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
            return attend(q, k, v, jax.numpy.asarray(segments), rule, Compute(attention=kernel))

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
    assert lowered.as_text().count("tpu_custom_call") == 3


def test_context_shards_have_equal_work_under_the_causal_mask():
    shares = []

    def record(q, k, v, segments, share):
        shares.append(share.indices)
        return q

    x = jax.ShapeDtypeStruct((1, 64, 1, 8), "float32")
    with layout_of(context=4).tracing():
        jax.eval_shape(lambda x: per_shard(record, x, x, x, np.ones((1, 64), np.int32)), x)
    assert (shares[0] + 1).sum(1).tolist() == [64 * 65 / 2 / 4] * 4
