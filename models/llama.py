"""Llama (arXiv:2302.13971)."""

import functools
from typing import Any

import jax
from flax import nnx

from ..configs.families.llama import LlamaConfig
from .decoder import Decoder
from .layers.attention import Attention
from .layers.block import Block, Layer
from .layers.mlp import MLP
from .layers.norms import RMSNorm
from .layers.rotary import Rotary


class Llama(Decoder):
    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        norm = functools.partial(RMSNorm, config.d_model, config.norm_eps)

        def block(rngs: nnx.Rngs) -> Block:
            attention = Attention(config, rotary=Rotary(config.rope_theta), bias=False, rngs=rngs)
            return Block(attention, self.make_mlp(config, rngs), norm, config.dropout)

        super().__init__(config, block, norm(), rngs)

    @staticmethod
    def make_mlp(config: Any, rngs: nnx.Rngs) -> Layer:
        return MLP(config, jax.nn.silu, bias=False, rngs=rngs)
