"""The Vision Transformer (arXiv:2010.11929)."""

import dataclasses
import functools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ...configs.families.vit import ViTConfig
from ..context import Context
from ..decoder import run_layers
from ..layers.attention import Attention
from ..layers.block import Block, Layer
from ..layers.linear import Dense, normal
from ..layers.mlp import MLP, exact_gelu
from ..layers.norms import LayerNorm
from ..layers.stack import Stack
from .hub_names import Names, Tensor, in_blocks

_PROJECTION = "vit.embeddings.patch_embeddings.projection"


class ViT(nnx.Module):
    config_class = ViTConfig
    names = Names(
        {
            "patches": _PROJECTION,
            "patches.weight": Tensor(
                f"{_PROJECTION}.weight",
                shape=lambda c, width, _: (width, c.channels, c.patch_size, c.patch_size),
            ),
            "class_token": Tensor("vit.embeddings.cls_token", shape=lambda _, width: (1, 1, width)),
            "positions": Tensor("vit.embeddings.position_embeddings", shape=lambda _, *shape: (1, *shape)),
            "norm": "vit.layernorm",
            "classifier": "classifier",
        }
        | in_blocks(
            "vit.encoder.layer.{}.",
            {
                "attention_norm": "layernorm_before",
                "attention.query": "attention.attention.query",
                "attention.key": "attention.attention.key",
                "attention.value": "attention.attention.value",
                "attention.out": "attention.output.dense",
                "mlp_norm": "layernorm_after",
                "mlp.up": "intermediate.dense",
                "mlp.down": "output.dense",
            },
        ),
        prefix="vit.",
        heads=("vit.pooler.", "pooler.", "classifier."),
    )

    def __init__(self, config: ViTConfig, *, rngs: nnx.Rngs) -> None:
        width, std = config.d_model, config.init_std
        norm = functools.partial(LayerNorm, width, config.norm_eps)

        def block(rngs: nnx.Rngs) -> Block:
            attention = Attention(config, qkv_bias=config.qkv_bias, rngs=rngs)
            return Block(attention, self.make_mlp(config, rngs), norm, config.dropout)

        self.patches = Dense(config.channels * config.patch_size**2, width, std, rngs=rngs)
        self.class_token = normal((width,), (None,), std, rngs)
        self.positions = normal((config.fixed_length, width), ("positions", "embed"), std, rngs)
        self.stack, self.norm = Stack(block, config.layers, rngs=rngs), norm()
        self.classifier = Dense(width, len(config.labels), std, rngs=rngs)
        self.patch_size, self.dropout_rate = config.patch_size, config.dropout

    def make_mlp(self, config: ViTConfig, rngs: nnx.Rngs) -> Layer:
        return MLP(config, exact_gelu, bias=True, rngs=rngs)

    def __call__(
        self, images: Float[Array, "batch side side channels"], context: Context
    ) -> Float[Array, "batch labels"]:
        batch, size, across = len(images), self.patch_size, images.shape[1] // self.patch_size
        patches = images.reshape(batch, across, size, across, size, -1).transpose(0, 1, 3, 5, 2, 4)
        x = self.patches(patches.reshape(batch, across**2, -1))
        first = jnp.broadcast_to(self.class_token[...], (batch, 1, x.shape[-1]))
        x = jnp.concatenate([first, x], axis=1) + self.positions[...]
        ones = jnp.ones(x.shape[:2], jnp.int32)
        context = dataclasses.replace(context, positions=ones.cumsum(1) - 1, segment_ids=ones)
        return self.classifier(self.norm(run_layers(self.stack, x, self.dropout_rate, context)[0][:, 0]))
