"""GPT-2 (Radford et al., 2019)."""

import functools

import jax
from flax import nnx
from jaxtyping import Array, Int

from ..configs.families.gpt2 import GPT2Config
from .context import Context
from .decoder import Decoder
from .hub.names import Names, Tensor, in_blocks
from .layers.attention import Attention
from .layers.block import Block, Stream
from .layers.linear import Table
from .layers.mlp import MLP
from .layers.norms import LayerNorm


class GPT2(Decoder):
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
                "attention.query": Tensor("attn.c_attn", transposed=True, parts=3, part=0),
                "attention.key": Tensor("attn.c_attn", transposed=True, parts=3, part=1),
                "attention.value": Tensor("attn.c_attn", transposed=True, parts=3, part=2),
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
            return Block(attention, MLP(config, jax.nn.gelu, bias=True, rngs=rngs), norm, config.dropout)

        super().__init__(config, block, norm(), rngs)
        self.positions = Table(config.longest_row, config.d_model, "positions", config.init_std, rngs=rngs)

    def embed(self, tokens: Int[Array, "batch length"], context: Context) -> Stream:
        return self.embedding(tokens, context) + self.positions(context.positions, context)
