"""Gemma 2 (arXiv:2408.00118) and Gemma 3's text model (arXiv:2503.19786)."""

import jax
from flax import nnx
from jaxtyping import Array, Int

from ...configs.families.gemma import Gemma2Config, Gemma3Config
from ..context import Context
from ..layers.attention import AttentionSpec
from ..layers.block import Hidden
from ..layers.mlp import MLP
from ..layers.norms import RMSNorm
from ..layers.rotary import Rotary
from .llama import LAYER, Llama


class Gemma2(Llama):
    config_class = Gemma2Config
    names = Llama.names.and_in_blocks(
        LAYER,
        {
            "attention_out_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "mlp_out_norm": "post_feedforward_layernorm",
        },
    )

    def embed(self, tokens: Int[Array, "batch length"], context: Context) -> Hidden:
        x = self.embedding(tokens, context)
        return x * x.shape[-1] ** 0.5

    def make_norm(self, config: Gemma2Config, width: int, rngs: nnx.Rngs) -> RMSNorm:
        return RMSNorm(width, config.norm_eps, offset=1)

    def make_mlp(self, config: Gemma2Config, rngs: nnx.Rngs) -> MLP:
        return MLP(config, jax.nn.gelu, bias=config.mlp_bias, rngs=rngs)

    def scale_dim(self, config: Gemma2Config) -> float:
        return config.query_scale_dim


class Gemma3(Gemma2):
    config_class = Gemma3Config
    names = Gemma2.names.without("(vision_tower|multi_modal_projector)")

    def attention_spec(self, config: Gemma3Config, window: int | None) -> AttentionSpec:
        spec = super().attention_spec(config, window)
        return (
            spec._replace(rotary=Rotary(config.local_rope_theta, None, config.rope_fraction))
            if window
            else spec
        )
