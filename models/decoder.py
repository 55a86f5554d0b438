"""What language models share: a head over the vocabulary, and for causal ones all the rest."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ..configs.model import ModelConfig
from ..sharding.axes import RESIDUAL, constrain
from ..sharding.context_parallel import can_balance
from .context import Auxiliary, Cached, Context
from .kernels.attention.plain import soft_cap
from .kernels.matmul import suits_weight_first, weight_first
from .layers.attention import Attention
from .layers.block import Hidden, dropout
from .layers.delta_net import GatedDeltaNet
from .layers.latent_attention import LatentAttention
from .layers.linear import Embedding
from .layers.norms import Norm
from .layers.stack import MakeBlock, Stack


class LanguageModel(nnx.Module):
    """The head is left to the loss, which never holds all logits."""

    vocab_size: int
    logit_cap: float | None = None

    def __call__(self, tokens: Int[Array, "batch length"], context: Context) -> tuple[Hidden, Auxiliary]:
        """The final hidden states."""
        raise NotImplementedError

    @property
    def head_weight(self) -> Float[Array, "padded_vocab embed"]:
        raise NotImplementedError

    def logits(self, hidden: Float[Array, "*rows embed"], platform: str = "") -> Float[Array, "*rows vocab"]:
        head = self.head_weight.astype(hidden.dtype)
        if suits_weight_first(hidden, platform):
            logits = weight_first(hidden, head)
        else:
            logits = jnp.einsum("...e,ve->...v", hidden, head, preferred_element_type=jnp.float32)
        return soft_cap(logits[..., : self.vocab_size], self.logit_cap)


class Decoder(LanguageModel):
    def __init__(
        self, config: ModelConfig, make_block: MakeBlock | Mapping[str, MakeBlock], norm: Norm, rngs: nnx.Rngs
    ) -> None:
        def table() -> Embedding:
            return Embedding(config.padded_vocab, config.d_model, "vocab", config.init_std, rngs=rngs)

        self.embedding = table()
        self.stack = Stack(make_block, config.kinds, rngs=rngs)
        self.norm = norm
        self.head = None if config.tie_embeddings else table()
        self.vocab_size, self.dropout_rate, self.logit_cap = config.vocab, config.dropout, config.logit_cap

    @property
    def has_stock_attention(self) -> bool:
        """Any other knows neither the KV cache, nor the order in which context parallelism deals out a row."""
        stock = [each.__call__ for each in (Attention, LatentAttention, GatedDeltaNet)]
        return all(
            type(getattr(block, "attention", None)).__call__ in stock for _, block in self.stack.blocks
        )

    def cached(self, rows: int, slots: int, dtype: Any) -> dict[str, dict[str, Cached]]:
        """The arrays of a `KVCache`."""
        return {
            run.name: {
                name: each._replace(
                    shape=(len(run.layers), rows, *each.shape), axes=(None, "batch", *each.axes)
                )
                for name, each in block.attention.cached(slots, dtype).items()
            }
            for run, block in (self.stack.blocks if self.has_stock_attention else ())
        }

    def embed(self, tokens: Int[Array, "batch length"], context: Context) -> Hidden:
        return self.embedding(tokens, context)

    def for_all_layers(
        self, tokens: Int[Array, "batch length"], embedded: Hidden, context: Context
    ) -> Auxiliary:
        """What the blocks find in `context.shared` from the start."""
        return {}

    def __call__(self, tokens: Int[Array, "batch length"], context: Context) -> tuple[Hidden, Auxiliary]:
        if self.has_stock_attention and context.kv_cache is None and can_balance(tokens.shape[1]):
            context = context.balanced()
        embedded = self.embed(tokens := context.as_laid_out(tokens), context)
        context = dataclasses.replace(context, shared=self.for_all_layers(tokens, embedded, context))
        x, auxiliary = run_layers(self.stack, embedded, self.dropout_rate, context)
        return context.in_order(self.norm(x).astype(x.dtype)), auxiliary

    @property
    def head_weight(self) -> Float[Array, "padded_vocab embed"]:
        return (self.head or self.embedding).weight[...]


def run_layers(
    stack: Stack, embedded: Hidden, dropout_rate: float, context: Context
) -> tuple[Hidden, Auxiliary]:
    x = constrain(embedded.astype(context.compute.dtype), *RESIDUAL)
    return stack(dropout(x, dropout_rate, context.fork(0)), context.fork(1))
