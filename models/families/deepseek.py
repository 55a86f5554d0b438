"""DeepSeek-V3 (arXiv:2412.19437), and GLM 4.5 (arXiv:2508.06471), which has its experts."""

from collections.abc import Collection
from typing import Any

import jax
from flax import nnx

from ...configs.families.deepseek import BalancedExpertsConfig, DeepseekV3Config, Glm4MoeConfig
from ..layers.block import Layer, Mixer
from ..layers.experts import Experts
from ..layers.latent_attention import LatentAttention
from ..layers.mlp import MLP
from ..layers.norms import RMSNorm
from ..layers.routers import BalancedRouter
from .llama import LAYER, Llama, mlp_tensors
from .mixtral import with_experts

_LATENT_NORM_EPS = 1e-6  # Whatever the config says of the others, as in Transformers.


def _prediction_layers(config: BalancedExpertsConfig, names: Collection[str]) -> list[str]:
    """Those for further tokens follow the others, and only their `eh_proj` tells them apart."""
    return [f"({name.removesuffix('.eh_proj.weight')})" for name in names if name.endswith(".eh_proj.weight")]


class BalancedExperts(Llama):
    names = (
        with_experts(Llama.names)
        .and_in_blocks(LAYER, {"mlp.router.balancing_bias": "mlp.gate.e_score_correction_bias"})
        .and_in_blocks(LAYER, mlp_tensors("mlp.shared", "mlp.shared_experts"))
        .and_in_blocks(LAYER, mlp_tensors("mlp", "mlp"), kind="dense")
        .without(_prediction_layers)
    )

    def make_sublayers(self, config: BalancedExpertsConfig, kind: str, rngs: nnx.Rngs) -> tuple[Mixer, Layer]:
        make_mlp = self.make_dense_mlp if kind == "dense" else self.make_mlp
        return self.make_attention(config, rngs), make_mlp(config, rngs)

    def make_dense_mlp(self, config: BalancedExpertsConfig, rngs: nnx.Rngs) -> Layer:
        return MLP(config, jax.nn.silu, bias=False, hidden=config.dense_mlp_dim, rngs=rngs)

    def make_mlp(self, config: BalancedExpertsConfig, rngs: nnx.Rngs) -> Layer:
        hidden = config.shared_experts * config.mlp_dim
        shared = MLP(config, jax.nn.silu, bias=False, hidden=hidden, rngs=rngs) if hidden else None
        return Experts(config, BalancedRouter(config, rngs=rngs), shared=shared, rngs=rngs)


class Glm4Moe(BalancedExperts):
    config_class = Glm4MoeConfig


class DeepseekV3(BalancedExperts):
    config_class = DeepseekV3Config
    names = BalancedExperts.names.and_in_blocks(
        LAYER,
        {
            "attention.query_latent": "self_attn.q_a_proj",
            "attention.query_norm": "self_attn.q_a_layernorm",
            "attention.query_expansion": "self_attn.q_b_proj",
            "attention.kv_latent": "self_attn.kv_a_proj_with_mqa",
            "attention.kv_norm": "self_attn.kv_a_layernorm",
            "attention.kv_expansion": "self_attn.kv_b_proj",
        },
    ).without("(vision_tower|mm_projector)")

    def make_attention(self, config: DeepseekV3Config, rngs: nnx.Rngs) -> Any:
        specs = self.attention_specs(config)
        return LatentAttention(config, specs, lambda width: RMSNorm(width, _LATENT_NORM_EPS), rngs=rngs)
