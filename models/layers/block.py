"""Transformer blocks."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ...sharding.axes import RESIDUAL, constrain
from ..context import Auxiliary, Context
from .norms import Norm

type Hidden = Float[Array, "batch length embed"]
type Mixer = Callable[[Hidden, Context], Hidden]
type Layer = Callable[[Hidden, Context], tuple[Hidden, Auxiliary]]


class Block(nnx.Module):
    """A pre-norm transformer block. As a `sandwich` it also norms what attention and the MLP give back."""

    def __init__(
        self,
        attention: Mixer,
        mlp: Layer,
        norm: Callable[[], Norm],
        dropout_rate: float,
        sandwich: bool = False,
        pre_norm: bool = True,
    ) -> None:
        self.attention, self.mlp, self.dropout_rate = attention, mlp, dropout_rate
        self.attention_norm, self.mlp_norm = (norm(), norm()) if pre_norm else (None, None)
        self.attention_out_norm, self.mlp_out_norm = (norm(), norm()) if sandwich else (None, None)

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        update = self.attention(from_residual(x, self.attention_norm), context)
        x = x + self.finish(update, self.attention_out_norm, context.fork(0))
        update, auxiliary = self.mlp(from_residual(x, self.mlp_norm), context)
        return x + self.finish(update, self.mlp_out_norm, context.fork(1)), auxiliary

    def finish(self, update: Hidden, norm: Norm | None, context: Context) -> Hidden:
        update = norm(update) if norm else update
        # A plain Flax layer computes in the type of its weights.
        return dropout(update.astype(context.compute.dtype), self.dropout_rate, context)


class PostNormBlock(Block):
    attention_norm: Any
    mlp_norm: Any

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        update = self.attention(from_residual(x), context)
        x = self.attention_norm(x + self.finish(update, None, context.fork(0)))
        update, auxiliary = self.mlp(from_residual(x), context)
        return self.mlp_norm(x + self.finish(update, None, context.fork(1))), auxiliary


def from_residual(x: Hidden, norm: Norm | None = None) -> Hidden:
    return constrain(constrain(norm(x) if norm else x, *RESIDUAL), "batch", "length", None)


def dropout(
    x: Float[Array, "batch length embed"], rate: float, context: Context
) -> Float[Array, "batch length embed"]:
    if not rate or context.rng_keys is None:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(context.rng_keys)
    return jnp.where(context.as_laid_out(keep), x / (1 - rate), 0)
