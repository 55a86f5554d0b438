"""BERT (arXiv:1810.04805), with a head for masked tokens or for classes."""

import functools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ...configs.families.bert import BertConfig
from ..context import Context
from ..decoder import LanguageModel, run_layers
from ..layers.attention import Attention
from ..layers.block import Layer, PostNormBlock, dropout
from ..layers.linear import Dense, Embedding
from ..layers.mlp import MLP, exact_gelu
from ..layers.norms import LayerNorm
from ..layers.stack import Stack
from .hub_names import Names, in_blocks


class Bert(LanguageModel):
    config_class = BertConfig
    names = Names(
        {
            "embedding": "bert.embeddings.word_embeddings",
            "positions": "bert.embeddings.position_embeddings",
            "token_types": "bert.embeddings.token_type_embeddings",
            "norm": "bert.embeddings.LayerNorm",
            "transform": "cls.predictions.transform.dense",
            "transform_norm": "cls.predictions.transform.LayerNorm",
            "head_bias": "cls.predictions.bias",
            "pooler": "bert.pooler.dense",
            "classifier": "classifier",
        }
        | in_blocks(
            "bert.encoder.layer.{}.",
            {
                "attention.query": "attention.self.query",
                "attention.key": "attention.self.key",
                "attention.value": "attention.self.value",
                "attention.out": "attention.output.dense",
                "attention_norm": "attention.output.LayerNorm",
                "mlp.up": "intermediate.dense",
                "mlp.down": "output.dense",
                "mlp_norm": "output.LayerNorm",
            },
        ),
        prefix="bert.",
        heads=("cls.", "bert.pooler.", "pooler.", "classifier."),
        copies={
            "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
            "cls.predictions.decoder.bias": "cls.predictions.bias",
        },
    )

    def __init__(self, config: BertConfig, *, rngs: nnx.Rngs) -> None:
        norm = functools.partial(LayerNorm, config.d_model, config.norm_eps)

        def table(rows: int, axis: str) -> Embedding:
            return Embedding(rows, config.d_model, axis, config.init_std, rngs=rngs)

        def block(rngs: nnx.Rngs) -> PostNormBlock:
            mlp = self.make_mlp(config, rngs)
            return PostNormBlock(Attention(config, rngs=rngs), mlp, norm, config.dropout)

        self.embedding = table(config.padded_vocab, "vocab")
        self.positions = table(config.longest_row, "positions")
        self.token_types = table(config.token_types, "positions")
        self.norm, self.stack = norm(), Stack(block, config.layers, rngs=rngs)
        self.dropout_rate, self.vocab_size, self.classifies = (
            config.dropout,
            config.vocab,
            bool(config.labels),
        )
        if self.classifies:
            self.pooler = Dense(config.d_model, config.d_model, config.init_std, rngs=rngs)
            self.classifier = Dense(config.d_model, len(config.labels), config.init_std, rngs=rngs)
        else:
            self.transform = Dense(config.d_model, config.d_model, config.init_std, rngs=rngs)
            self.transform_norm = norm()
            self.head_bias = nnx.Param(jnp.zeros(config.padded_vocab), axes=("vocab",))

    def make_mlp(self, config: BertConfig, rngs: nnx.Rngs) -> Layer:
        return MLP(config, exact_gelu, bias=True, rngs=rngs)

    def __call__(self, tokens: Int[Array, "batch length"], context: Context) -> Any:
        """The classes' logits if it has labels, and otherwise what any language model returns."""
        x = (
            self.embedding(tokens, context)
            + self.positions(context.positions, context)
            + self.token_types.weight[0]
        )
        x, auxiliary = run_layers(self.stack, self.norm(x), self.dropout_rate, context)
        if self.classifies:
            pooled = jnp.tanh(self.pooler(x[:, :1]))
            return self.classifier(dropout(pooled, self.dropout_rate, context.fork(2)))[:, 0]
        x = self.transform_norm(exact_gelu(self.transform(x))).astype(x.dtype)
        return jnp.pad(x, [(0, 0), (0, 0), (0, 1)], constant_values=1), auxiliary

    @property
    def head_weight(self) -> Float[Array, "padded_vocab embed"]:
        """The bias is one more column, which meets a constant 1, so that the loss needs only a matmul."""
        return jnp.concatenate([self.embedding.weight[...], self.head_bias[...][:, None]], axis=1)
