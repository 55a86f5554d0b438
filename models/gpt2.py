"""GPT-2 (Radford et al., 2019)."""

import functools

import jax
from flax import nnx
from jaxtyping import Array, Int

from ..configs.families.gpt2 import GPT2Config
from .context import Context
from .decoder import Decoder
from .layers.attention import Attention
from .layers.block import Block, Stream
from .layers.linear import Table
from .layers.mlp import MLP
from .layers.norms import LayerNorm


class GPT2(Decoder):
    def __init__(self, config: GPT2Config, *, rngs: nnx.Rngs) -> None:
        norm = functools.partial(LayerNorm, config.d_model, config.norm_eps)

        def block(rngs: nnx.Rngs) -> Block:
            attention = Attention(config, rotary=None, bias=True, rngs=rngs)
            return Block(attention, MLP(config, jax.nn.gelu, bias=True, rngs=rngs), norm, config.dropout)

        super().__init__(config, block, norm(), rngs)
        self.positions = Table(config.longest_row, config.d_model, "positions", config.init_std, rngs=rngs)

    def embed(self, tokens: Int[Array, "batch length"], context: Context) -> Stream:
        return self.embedding(tokens) + self.positions(context.positions)
