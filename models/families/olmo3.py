"""OLMo 3 (arXiv:2512.13961)."""

from flax import nnx
from jaxtyping import Array, Float

from ...configs.families.olmo3 import Olmo3Config
from ..layers.attention import Attention, AttentionSpec
from ..layers.norms import RMSNorm
from ..layers.rotary import Rotary
from .llama import LAYER, Llama


class Olmo3(Llama):
    config_class = Olmo3Config
    names = Llama.names.and_in_blocks(
        LAYER,
        {"attention_out_norm": "post_attention_layernorm", "mlp_out_norm": "post_feedforward_layernorm"},
    )

    def make_attention(self, config: Olmo3Config, rngs: nnx.Rngs) -> Attention:
        attention = super().make_attention(config, rngs)
        if config.qk_norm:
            attention.query_norm = NormOverHeads(config.heads * config.head_dim, config.norm_eps)
            attention.key_norm = NormOverHeads(config.kv_heads * config.head_dim, config.norm_eps)
        return attention

    def attention_spec(self, config: Olmo3Config, window: int | None) -> AttentionSpec:
        spec = super().attention_spec(config, window)
        return (
            spec._replace(rotary=Rotary(config.local_rope_theta, None, config.rope_fraction))
            if window
            else spec
        )


class NormOverHeads(RMSNorm):
    def __call__(self, x: Float[Array, "*rows heads head_dim"]) -> Float[Array, "*rows heads head_dim"]:
        return super().__call__(x.reshape(*x.shape[:-2], -1)).reshape(x.shape)
