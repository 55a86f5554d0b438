"""The step lowered for TPUs with plain JAX. That proves the specs and Pallas's lowering, not the TPU compiler."""

import re
from types import SimpleNamespace

import pytest

from meshrun.configs import load_config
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


@pytest.mark.parametrize(("remat", "calls"), [("none", 1), ("dots", 1), ("attention", 1), ("full", 2)])
def test_only_full_remat_runs_attention_forward_twice(remat, calls):
    text = lowered("TPU v5", 1, "data.seq_len=128", f"step.remat={remat}")
    assert text.count('kernel_name = "splash_mha_fwd') == calls
