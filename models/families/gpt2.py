"""GPT-2 (Radford et al., 2019)."""

import functools

import jax
from flax import nnx
from jaxtyping import Array, Int

from ...configs.families.gpt2 import GPT2Config
from ..context import Context
from ..decoder import Decoder
from ..layers.attention import Attention
from ..layers.block import Block, Hidden, Layer
from ..layers.linear import Embedding
from ..layers.mlp import MLP
from ..layers.norms import LayerNorm
from .hub_names import Names, Tensor, fused, in_blocks


class GPT2(Decoder):
    config_class = GPT2Config
    names = Names(
        {
            "embedding": "transformer.wte",
            "positions": "transformer.wpe",
            "norm": "transformer.ln_f",
            "head": "lm_head",
        }
        | in_blocks(
            "transformer.h.{}.",
            {
                "attention_norm": "ln_1",
                **fused(
                    "attn.c_attn",
                    "attention.query",
                    "attention.key",
                    "attention.value",
                    transposed=True,
                    axis=-1,
                ),
                "attention.out": Tensor("attn.c_proj", transposed=True),
                "mlp_norm": "ln_2",
                "mlp.up": Tensor("mlp.c_fc", transposed=True),
                "mlp.down": Tensor("mlp.c_proj", transposed=True),
            },
        ),
        prefix="transformer.",
        copies={"lm_head.weight": "transformer.wte.weight"},
    )

    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        norm = functools.partial(LayerNorm, config.d_model, config.norm_eps)

        def block(rngs: nnx.Rngs) -> Block:
            attention = Attention(config, rngs=rngs)
            return Block(attention, self.make_mlp(config, rngs), norm, config.dropout)

        super().__init__(config, block, norm(), rngs)
        self.positions = Embedding(
            config.longest_row, config.d_model, "positions", config.init_std, rngs=rngs
        )

    def make_mlp(self, config: GPT2Config, rngs: nnx.Rngs) -> Layer:
        return MLP(config, jax.nn.gelu, bias=True, rngs=rngs)

    def embed(self, tokens: Int[Array, "batch length"], context: Context) -> Hidden:
        return self.embedding(tokens, context) + self.positions(context.positions, context)
