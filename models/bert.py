"""BERT (arXiv:1810.04805), with a head for masked tokens or for classes."""

import functools

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ..configs.families.bert import BertConfig
from .context import Auxiliary, Context
from .decoder import LanguageModel, through
from .hub.names import Names, in_blocks
from .layers.attention import Attention
from .layers.block import PostNormBlock, Stream
from .layers.dense import Dense
from .layers.dropout import dropout
from .layers.linear import Table
from .layers.mlp import MLP, exact_gelu
from .layers.norms import LayerNorm
from .layers.stack import Stack


class Bert(nnx.Module):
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

        def table(rows: int, axis: str) -> Table:
            return Table(rows, config.d_model, axis, config.init_std, rngs=rngs)

        def block(rngs: nnx.Rngs) -> PostNormBlock:
            mlp = MLP(config, exact_gelu, bias=True, rngs=rngs)
            return PostNormBlock(Attention(config, rngs=rngs), mlp, norm, config.dropout)

        self.embedding = table(config.padded_vocab, "vocab")
        self.positions = table(config.longest_row, "positions")
        self.token_types = table(config.token_types, "positions")
        self.norm, self.stack = norm(), Stack(block, config.layers, rngs=rngs)
        self.dropout_rate = config.dropout

    def encode(self, tokens: Int[Array, "batch length"], context: Context) -> tuple[Stream, Auxiliary]:
        x = (
            self.embedding(tokens, context)
            + self.positions(context.positions, context)
            + self.token_types.weight[0]
        )
        return through(self.stack, self.norm(x), self.dropout_rate, context)


class MaskedBert(Bert, LanguageModel):
    def __init__(self, config: BertConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.transform = Dense(config.d_model, config.d_model, config.init_std, rngs=rngs)
        self.transform_norm = LayerNorm(config.d_model, config.norm_eps)
        self.head_bias = nnx.Param(jnp.zeros(config.padded_vocab), axes=("vocab",))
        self.vocab_size = config.vocab

    def __call__(self, tokens: Int[Array, "batch length"], context: Context) -> tuple[Stream, Auxiliary]:
        x, auxiliary = self.encode(tokens, context)
        x = self.transform_norm(exact_gelu(self.transform(x))).astype(x.dtype)
        return jnp.pad(x, [(0, 0), (0, 0), (0, 1)], constant_values=1), auxiliary

    @property
    def head_weight(self) -> Float[Array, "padded_vocab embed"]:
        """The bias is one more column, which meets a constant 1, so that the loss needs only a product."""
        return jnp.concatenate([self.embedding.weight[...], self.head_bias[...][:, None]], axis=1)


class BertClassifier(Bert):
    def __init__(self, config: BertConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.pooler = Dense(config.d_model, config.d_model, config.init_std, rngs=rngs)
        self.classifier = Dense(config.d_model, len(config.labels), config.init_std, rngs=rngs)

    def __call__(self, tokens: Int[Array, "batch length"], context: Context) -> Float[Array, "batch labels"]:
        pooled = jnp.tanh(self.pooler(self.encode(tokens, context)[0][:, :1]))
        return self.classifier(dropout(pooled, self.dropout_rate, context.fork(2)))[:, 0]
