"""What causal language models share: embedding, stack, norm and head."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ..configs.model import ModelConfig
from ..sharding.axes import STREAM, constrain
from .context import Auxiliary, Context
from .layers.block import Layer, Stream
from .layers.dropout import dropout
from .layers.linear import Table
from .layers.norms import Norm
from .layers.stack import Stack


class Decoder(nnx.Module):
    def __init__(
        self, config: ModelConfig, make_block: Callable[[nnx.Rngs], Layer], norm: Norm, rngs: nnx.Rngs
    ) -> None:
        def table() -> Table:
            return Table(config.padded_vocab, config.d_model, "vocab", config.init_std, rngs=rngs)

        self.embedding = table()
        self.stack = Stack(make_block, config.layers, rngs=rngs)
        self.norm = norm
        self.head = None if config.tie_embeddings else table()
        self.vocab_size, self.dropout_rate = config.vocab, config.dropout

    def embed(self, tokens: Int[Array, "batch length"], context: Context) -> Stream:
        return self.embedding(tokens)

    def __call__(self, tokens: Int[Array, "batch length"], context: Context) -> tuple[Stream, Auxiliary]:
        """The final hidden states. The head is left to the loss, which never holds all logits."""
        x = constrain(self.embed(tokens, context).astype(context.compute.dtype), *STREAM)
        x, auxiliary = self.stack(dropout(x, self.dropout_rate, context.fork(0)), context.fork(1))
        return self.norm(x), auxiliary

    @property
    def head_weight(self) -> Float[Array, "padded_vocab embed"]:
        return (self.head or self.embedding).weight[...]

    def logits(self, hidden: Float[Array, "*rows embed"]) -> Float[Array, "*rows vocab"]:
        head = self.head_weight.astype(hidden.dtype)
        return jnp.einsum("...e,ve->...v", hidden, head, preferred_element_type=jnp.float32)[
            ..., : self.vocab_size
        ]
