"""Qwen 3.5's text model, dense and with experts."""

import jax
from flax import nnx

from ...configs.families.qwen3_5 import Qwen3_5Config, Qwen3_5MoeConfig
from ..layers.block import Layer, Mixer
from ..layers.delta_net import GatedDeltaNet
from ..layers.experts import Experts
from ..layers.linear import Linear
from ..layers.mlp import MLP
from ..layers.norms import RMSNorm
from .hub_names import fused
from .llama import LAYER, Llama, mlp_tensors
from .mixtral import with_experts

_MIXED = ("attention.query", "attention.key", "attention.value")


class Qwen3_5(Llama):
    config_class = Qwen3_5Config
    names = Llama.names.and_in_blocks(
        LAYER + "linear_attn.",
        {
            "attention.gate": "in_proj_z",
            "attention.strength": "in_proj_b",
            "attention.step": "in_proj_a",
            "attention.step_bias": "dt_bias",
            "attention.log_rate": "A_log",
            "attention.norm": "norm",
            "attention.out": "out_proj",
        }
        | fused("in_proj_qkv", *_MIXED)
        | fused(
            "conv1d.weight", *(f"{each}_taps" for each in _MIXED), shape=lambda _, rows, taps: (rows, 1, taps)
        ),
        kind="linear",
    ).without("(visual|mtp)")

    def make_sublayers(self, config: Qwen3_5Config, kind: str, rngs: nnx.Rngs) -> tuple[Mixer, Layer]:
        make_attention = self.make_linear_attention if kind == "linear" else self.make_attention
        return make_attention(config, rngs), self.make_mlp(config, rngs)

    def make_linear_attention(self, config: Qwen3_5Config, rngs: nnx.Rngs) -> Mixer:
        return GatedDeltaNet(config, rngs=rngs)

    def make_norm(self, config: Qwen3_5Config, width: int, rngs: nnx.Rngs) -> RMSNorm:
        return RMSNorm(width, config.norm_eps, offset=1)


class Qwen3_5Moe(Qwen3_5):
    config_class = Qwen3_5MoeConfig
    names = with_experts(Qwen3_5.names).and_in_blocks(
        LAYER, {"mlp.shared_gate": "mlp.shared_expert_gate", **mlp_tensors("mlp.shared", "mlp.shared_expert")}
    )

    def make_mlp(self, config: Qwen3_5MoeConfig, rngs: nnx.Rngs) -> Experts:
        shared = MLP(config, jax.nn.silu, bias=False, hidden=config.shared_mlp_dim, rngs=rngs)
        gate = Linear((config.d_model, 1), ("embed", None), config.init_std, bias=False, rngs=rngs)
        return Experts(config, shared=shared, shared_gate=gate, rngs=rngs)
