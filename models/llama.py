"""Llama (arXiv:2302.13971), and with a few switches Mistral and Qwen."""

from typing import Any

import jax
from flax import nnx

from ..configs.families.llama import LlamaConfig
from .decoder import Decoder
from .hub.names import Names, in_blocks
from .kernels.plain_attention import Rule
from .layers.attention import Attention, Manner
from .layers.block import Block, Layer
from .layers.mlp import MLP
from .layers.norms import RMSNorm
from .layers.rotary import Rotary

LAYER = "model.layers.{}."


class Llama(Decoder):
    names = Names(
        {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
        | in_blocks(
            LAYER,
            {
                "attention_norm": "input_layernorm",
                "attention.query": "self_attn.q_proj",
                "attention.key": "self_attn.k_proj",
                "attention.value": "self_attn.v_proj",
                "attention.out": "self_attn.o_proj",
                "attention.query_norm": "self_attn.q_norm",
                "attention.key_norm": "self_attn.k_norm",
                "mlp_norm": "post_attention_layernorm",
                "mlp.gate": "mlp.gate_proj",
                "mlp.up": "mlp.up_proj",
                "mlp.down": "mlp.down_proj",
            },
        ),
        prefix="model.",
        copies={"lm_head.weight": "model.embed_tokens.weight"},
    )

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        def norm(width: int = config.d_model) -> RMSNorm:
            return self.make_norm(width, config.norm_eps)

        def block(rngs: nnx.Rngs) -> Block:
            attention = Attention(
                config,
                [self.manner(config, window) for window in config.windows],
                qkv_bias=config.attention_bias or config.qkv_bias,
                out_bias=config.attention_bias,
                head_norm=(lambda: norm(config.head_dim)) if config.head_norms else None,
                scale_dim=self.scale_dim(config),
                rngs=rngs,
            )
            sandwich = config.norms_in_a_block == 4
            return Block(attention, self.make_mlp(config, rngs), norm, config.dropout, sandwich)

        super().__init__(config, block, norm(), rngs)

    @staticmethod
    def make_norm(width: int, eps: float) -> RMSNorm:
        return RMSNorm(width, eps)

    @staticmethod
    def make_mlp(config: Any, rngs: nnx.Rngs) -> Layer:
        return MLP(config, jax.nn.silu, bias=config.mlp_bias, rngs=rngs)

    @staticmethod
    def manner(config: Any, window: int | None) -> Manner:
        return Manner(Rule(window), Rotary(config.rope_theta, config.rope_scaling))

    @staticmethod
    def scale_dim(config: Any) -> float:
        return config.head_dim
