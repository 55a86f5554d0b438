"""Llama (arXiv:2302.13971), and with a few switches Mistral, Qwen and SmolLM3."""

import functools
from typing import Any

import jax
from flax import nnx

from ...configs.families.llama import LlamaConfig, MistralConfig, SmolLM3Config
from ...configs.families.qwen import Qwen2Config, Qwen3Config
from ..decoder import Decoder
from ..kernels.attention.plain import MaskSpec
from ..layers.attention import Attention, AttentionSpec
from ..layers.block import Block, Layer, Mixer
from ..layers.mlp import MLP
from ..layers.norms import Norm, RMSNorm
from ..layers.rotary import Rotary
from .hub_names import Names, Tensors, in_blocks

LAYER = "model.layers.{}."


def mlp_tensors(ours: str, module: str) -> Tensors:
    return {f"{ours}.{name}": f"{module}.{name}_proj" for name in ("gate", "up", "down")}


class Llama(Decoder):
    """A variant overrides `make_mlp`, `make_attention` or `make_norm`."""

    config_class = LlamaConfig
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
                **mlp_tensors("mlp", "mlp"),
            },
        ),
        prefix="model.",
        copies={"lm_head.weight": "model.embed_tokens.weight"},
    )

    def __init__(self, config: LlamaConfig, *, rngs: nnx.Rngs) -> None:
        blocks = {kind: functools.partial(self.make_block, config, kind) for kind in config.kinds}
        super().__init__(config, blocks, self.make_norm(config, config.d_model, rngs), rngs)

    def make_block(self, config: Any, kind: str, rngs: nnx.Rngs) -> Layer:
        attention, mlp = self.make_sublayers(config, kind, rngs)
        norm = functools.partial(self.make_norm, config, config.d_model, rngs)
        return Block(attention, mlp, norm, config.dropout, config.norms_after, config.norms_before)

    def make_sublayers(self, config: Any, kind: str, rngs: nnx.Rngs) -> tuple[Mixer, Layer]:
        return self.make_attention(config, rngs), self.make_mlp(config, rngs)

    def make_attention(self, config: Any, rngs: nnx.Rngs) -> Any:
        return Attention(
            config,
            self.attention_specs(config),
            qkv_bias=config.attention_bias or config.qkv_bias,
            out_bias=config.out_bias,
            head_norm=(lambda: self.make_norm(config, config.head_dim, rngs)) if config.qk_norm else None,
            scale_dim=self.scale_dim(config),
            gated=config.gated_attention,
            rngs=rngs,
        )

    def make_norm(self, config: Any, width: int, rngs: nnx.Rngs) -> Norm:
        return RMSNorm(width, config.norm_eps)

    def make_mlp(self, config: Any, rngs: nnx.Rngs) -> Layer:
        return MLP(config, jax.nn.silu, bias=config.mlp_bias, rngs=rngs)

    def attention_specs(self, config: Any) -> list[AttentionSpec]:
        return [self.attention_spec(config, window) for window in config.windows]

    def attention_spec(self, config: Any, window: int | None) -> AttentionSpec:
        rotary = Rotary(config.rope_theta, config.rope_scaling, config.rope_fraction)
        return AttentionSpec(MaskSpec(window, cap=config.attention_cap), rotary)

    def scale_dim(self, config: Any) -> float:
        return config.head_dim


class Mistral(Llama):
    config_class = MistralConfig


class Qwen2(Llama):
    config_class = Qwen2Config


class Qwen3(Llama):
    config_class = Qwen3Config


class SmolLM3(Llama):
    config_class = SmolLM3Config

    def attention_specs(self, config: SmolLM3Config) -> list[AttentionSpec]:
        specs = enumerate(super().attention_specs(config))
        return [spec._replace(rotary=None) if n in config.layers_without_rope else spec for n, spec in specs]
