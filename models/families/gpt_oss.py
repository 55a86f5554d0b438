"""gpt-oss (arXiv:2508.10925)."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from ...configs.families.gpt_oss import GptOssConfig
from ..layers.attention import Attention
from ..layers.experts import Experts
from .hub_names import fused
from .llama import LAYER, Llama


class GptOss(Llama):
    config_class = GptOssConfig
    names = Llama.names.and_in_blocks(
        LAYER,
        {
            "attention.sinks": "self_attn.sinks",
            "mlp.router": "mlp.router",
            "mlp.down": "mlp.experts.down_proj",
            "mlp.down_bias": "mlp.experts.down_proj_bias",
        }
        | fused("mlp.experts.gate_up_proj", "mlp.gate", "mlp.up", axis=-1, interleaved=True)
        | fused("mlp.experts.gate_up_proj_bias", "mlp.gate_bias", "mlp.up_bias", axis=-1, interleaved=True),
    )

    def make_attention(self, config: GptOssConfig, rngs: nnx.Rngs) -> Attention:
        attention = super().make_attention(config, rngs)
        attention.sinks = nnx.Param(jnp.zeros(config.heads), axes=(None,))
        return attention

    def make_mlp(self, config: GptOssConfig, rngs: nnx.Rngs) -> Experts:
        limit, alpha = config.swiglu_limit, config.swiglu_alpha

        def clamped_swiglu(gate: Array, up: Array) -> Array:
            gate = jnp.minimum(gate, limit)
            return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)

        return Experts(config, gating=clamped_swiglu, bias=True, rngs=rngs)
