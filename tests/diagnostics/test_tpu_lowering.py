"""The step lowered for TPUs with plain JAX. That proves the specs and Pallas's lowering, not the TPU compiler."""

import re
from types import SimpleNamespace

import jax
import pytest

from meshrun.configs import load_config
from meshrun.configs.mesh import MeshConfig
from meshrun.models.context import ComputeOptions
from meshrun.models.kernels.attention.dispatch import attend
from meshrun.models.kernels.attention.plain import MaskSpec
from meshrun.models.sharded import ShardedModel
from meshrun.sharding.layout import Layout
from meshrun.trainer.step import TrainStep

SHAPE = [
    "model={layers: 4, d_model: 256, heads: 4, kv_heads: 2, head_dim: 128, mlp_dim: 384, vocab_size: 1000}",
    "data.batch_size=16",
]
MIXTRAL = "model.family=mixtral"


def lowered(kind, devices, *keys):
    config = load_config("quickstart", [*SHAPE, *keys])
    device = SimpleNamespace(platform="tpu", device_kind=kind)
    ours = TrainStep(ShardedModel(config, Layout.abstract(config.mesh_on(devices), device)))
    with ours.model.layout.tracing():
        traced = ours.jitted.trace(*ours.arguments)
        return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("kind", "devices", "keys", "kernels"),
    [
        (
            "TPU v6 lite",
            32,
            [MIXTRAL, "mesh={data: 2, stage: 2, fsdp: 2, expert: 2, tensor: 2}", "data.seq_len=3200"],
            {"splash_mha_fwd", "splash_mha_dkv", "kernel"},
        ),
        (
            "TPU v5",
            8,
            ["mesh={data: 2, context: 4}", "data.seq_len=32768", "step={microbatches: 2, remat: offload}"],
            {"splash_mha_fwd", "splash_mha_dkv", "splash_mha_dq"},
        ),
        (
            "TPU v5 lite",
            4,
            [
                MIXTRAL,
                "mesh={expert: 4}",
                "data.seq_len=2500",
                "step={precision: int8, offload_optimizer: true}",
            ],
            set(),
        ),
    ],
    ids=["megablox, fused backward", "long rows", "no kernel fits"],
)
def test_the_step_lowers_with_nothing_of_length_by_length(kind, devices, keys, kernels):
    text = lowered(kind, devices, *keys)
    assert set(re.findall(r'kernel_name = "(splash_mha_[a-z]+|\w+)', text)) == kernels
    length = int(re.search(r"seq_len=(\d+)", " ".join(keys))[1])
    shapes = {tuple(map(int, sides.split("x"))) for sides in re.findall(r"tensor<([\dx]+)x[a-z]", text)}
    assert not [shape for shape in shapes if sum(side in (length, length // 4) for side in shape) > 1]


@pytest.mark.parametrize(
    ("width", "value_width", "has_sinks", "block", "matmuls"),
    [
        (192, 128, False, 512, {"": (1, 1), "_dkv": (3, 2)}),
        (64, 64, True, 1024, {"": (1, 1), "_dkv": (3, 2)}),
        (512, 512, False, 256, {"": (1, 1), "_dq": (2, 1), "_dkv": (2, 2)}),
    ],
    ids=["narrow values", "sinks", "wide heads"],
)
def test_splash_lowers_for_unusual_heads_and_states_their_flops(
    width, value_width, has_sinks, block, matmuls
):
    """`matmuls` counts, for each kernel, those as wide as a key and those as wide as a value."""
    length, compute = 4096, ComputeOptions(attention="splash", platform="tpu")
    device = SimpleNamespace(platform="tpu", device_kind="TPU v5")
    layout = Layout.abstract(MeshConfig(fsdp=1, stage=2, tensor=2), device)

    def stages(*shape, dtype="bfloat16"):
        return jax.ShapeDtypeStruct((2, *shape), dtype, sharding=layout.sharding())

    def total(inputs, segment_ids):
        def one_stage(q, k, v, sinks, segment_ids):
            return attend(q, k, v, segment_ids, MaskSpec(), compute, sinks)

        return jax.vmap(one_stage, spmd_axis_name="stage")(*inputs, segment_ids).sum()

    qkv = [stages(2, length, *head) for head in ((8, width), (2, width), (2, value_width))]
    inputs = (*qkv, stages(8, dtype="float32") if has_sinks else None)
    with layout.tracing():
        traced = jax.jit(jax.grad(total)).trace(inputs, stages(2, length, dtype="int32"))
        text = traced.lower(lowering_platforms=("tpu",)).as_text(debug_info=True)
    assert text.count("stablehlo.custom_call @tpu_custom_call") == len(matmuls)
    scores = 4 * length * (length + block) // 2
    for kernel, (with_keys, with_values) in matmuls.items():
        assert f"flops{kernel}={2 * scores * (with_keys * width + with_values * value_width)}" in text


@pytest.mark.parametrize(("remat", "calls"), [("none", 1), ("dots", 1), ("attention", 1), ("full", 2)])
def test_only_full_remat_runs_attention_forward_twice(remat, calls):
    text = lowered("TPU v5", 1, "data.seq_len=128", f"step.remat={remat}")
    assert text.count('kernel_name = "splash_mha_fwd') == calls
