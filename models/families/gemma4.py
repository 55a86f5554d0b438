"""Gemma 4's text model, dense and with experts."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from ...configs.families.gemma4 import Gemma4Config
from ..context import SHARED, Auxiliary, Context
from ..layers.attention import Attention, AttentionSpec
from ..layers.block import Block, Hidden, Layer, from_residual
from ..layers.layer_inputs import LAYER_INPUTS, LayerInputGate, LayerInputs
from ..layers.norms import RMSNorm, WeightlessNorm
from ..layers.parallel_experts import ParallelExperts
from ..layers.rotary import Rotary
from ..layers.state import State
from .gemma import Gemma2
from .llama import LAYER
from .mixtral import fused_expert_tensors


def _unused_keys_and_values(config: Gemma4Config, names: Any) -> list[str]:
    sharing = range(config.layers - config.kv_shared_layers, config.layers)
    return [rf"layers\.{layer}\.(self_attn\.[kv]_(?:proj|norm))" for layer in sharing]


class Gemma4(Gemma2):
    config_class = Gemma4Config
    names = (
        Gemma2.names.and_outside(
            {
                "layer_inputs.table": "model.embed_tokens_per_layer",
                "layer_inputs.projection": "model.per_layer_model_projection",
                "layer_inputs.norm": "model.per_layer_projection_norm",
            }
        )
        .and_in_blocks(
            LAYER,
            {
                "output_scale": "layer_scalar",
                "layer_input.gate": "per_layer_input_gate",
                "layer_input.out": "per_layer_projection",
                "layer_input.norm": "post_per_layer_input_norm",
                "experts.router": "router.proj",
                "experts.router.expert_scale": "router.per_expert_scale",
                "experts.router_norm.scale": "router.scale",
                "experts.in_norm": "pre_feedforward_layernorm_2",
                "experts.out_norm": "post_feedforward_layernorm_2",
                "experts.mlp_norm": "post_feedforward_layernorm_1",
                **fused_expert_tensors("experts", ours="experts"),
            },
        )
        .without(
            "(vision_tower|audio_tower|embed_vision|embed_audio|vision_embedder)", _unused_keys_and_values
        )
    )

    def __init__(self, config: Gemma4Config, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.layer_inputs = LayerInputs(config, rngs=rngs) if config.layer_input_dim else None

    def for_all_layers(
        self, tokens: Int[Array, "batch length"], embedded: Hidden, context: Context
    ) -> Auxiliary:
        return {LAYER_INPUTS: self.layer_inputs(tokens, embedded, context)} if self.layer_inputs else {}

    def make_block(self, config: Gemma4Config, kind: str, rngs: nnx.Rngs) -> Layer:
        own = config.of_kind(kind)
        attention, mlp = self.make_attention(own, rngs), self.make_mlp(own, rngs)
        source = config.kv_source(kind)
        if kind.endswith("shared") and source is not None:
            attention.key = attention.value = attention.key_norm = None
            attention.cache_owner = config.place_of(source)
        elif kind == "full" and config.keys_as_values:
            attention.value = None
        norm = functools.partial(self.make_norm, config, config.d_model, rngs)
        return Gemma4Block(config, attention, mlp, norm, source, rngs)

    def make_attention(self, config: Gemma4Config, rngs: nnx.Rngs) -> Attention:
        attention = super().make_attention(config, rngs)
        attention.value_norm = WeightlessNorm(config.norm_eps)
        # Nothing else scales the scores, which would start far too sharp.
        attention.query_norm.scale[...] *= (config.query_scale_dim / config.head_dim) ** 0.5
        return attention

    def make_norm(self, config: Any, width: int, rngs: nnx.Rngs) -> RMSNorm:
        return RMSNorm(width, config.norm_eps)

    def attention_spec(self, config: Any, window: int | None) -> AttentionSpec:
        full = Rotary(config.rope_theta, config.rope_scaling, config.rope_fraction, proportional=True)
        rotary = Rotary(config.local_rope_theta) if window else full
        return super().attention_spec(config, window)._replace(rotary=rotary)


class Gemma4Block(Block):
    def __init__(
        self,
        config: Gemma4Config,
        attention: Attention,
        mlp: Layer,
        norm: Any,
        source: int | None,
        rngs: nnx.Rngs,
    ) -> None:
        """`source` is the layer whose keys and values later ones with this window use."""
        super().__init__(attention, mlp, norm, config.dropout, sandwich=True)
        self.experts = (
            ParallelExperts(config.of_experts, config.norm_eps, rngs=rngs) if config.experts else None
        )
        self.layer_input = LayerInputGate(config, rngs=rngs) if config.layer_input_dim else None
        self.output_scale, self.source = State(jnp.ones(1), axes=(None,)), source

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        update, shared = self._attend(from_residual(x, self.attention_norm), context)
        x = x + self.finish(update, self.attention_out_norm, context.fork(0))
        update, auxiliary = self.mlp(from_residual(x, self.mlp_norm), context)
        if self.experts:
            update, auxiliary = self.experts.beside(update, x, context)
        x = x + self.finish(update, self.mlp_out_norm, context.fork(1))
        if self.layer_input:
            x = x + self.layer_input(x, context)
        return x * self.output_scale.read().astype(x.dtype), auxiliary | shared

    def _attend(self, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        attention: Any = self.attention
        if self.source is None or context.kv_cache is not None:
            return attention(x, context), {}
        names = [f"{each}/{self.source}" for each in ("keys", "values")]
        if not (own := attention.keys_and_values(x, context)):
            return attention(x, context, [context.shared[name].astype(x.dtype) for name in names]), {}
        offered = (jnp.where(context.layer == self.source, each, 0) for each in own)
        return attention(x, context, own), {
            SHARED + name: each for name, each in zip(names, offered, strict=True)
        }
