"""Transformer blocks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ...sharding.axes import RESIDUAL, constrain
from ..context import Auxiliary, Context
from .attention import Attention
from .norms import Norm

type Hidden = Float[Array, "batch length embed"]
type Layer = Callable[[Hidden, Context], tuple[Hidden, Auxiliary]]


class Block(nnx.Module):
    """A pre-norm transformer block. As a `sandwich` it also norms what attention and the MLP give back."""

    def __init__(
        self,
        attention: Attention,
        mlp: Layer,
        norm: Callable[[], Norm],
        dropout_rate: float,
        sandwich: bool = False,
    ) -> None:
        self.attention_norm, self.attention = norm(), attention
        self.mlp_norm, self.mlp = norm(), mlp
        self.attention_out_norm, self.mlp_out_norm = (norm(), norm()) if sandwich else (None, None)
        self.dropout_rate = dropout_rate

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        update = self.attention(_from_residual(self.attention_norm(x)), context)
        x = x + self._finish(update, self.attention_out_norm, context.fork(0))
        update, auxiliary = self.mlp(_from_residual(self.mlp_norm(x)), context)
        return x + self._finish(update, self.mlp_out_norm, context.fork(1)), auxiliary

    def _finish(self, update: Hidden, norm: Norm | None, context: Context) -> Hidden:
        update = norm(update) if norm else update
        # A plain Flax layer computes in the type of its weights.
        return dropout(update.astype(context.compute.dtype), self.dropout_rate, context)


class PostNormBlock(Block):
    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        update = self.attention(_from_residual(x), context)
        x = self.attention_norm(x + self._finish(update, None, context.fork(0)))
        update, auxiliary = self.mlp(_from_residual(x), context)
        return self.mlp_norm(x + self._finish(update, None, context.fork(1))), auxiliary


def _from_residual(x: Hidden) -> Hidden:
    return constrain(constrain(x, *RESIDUAL), "batch", "length", None)


def dropout(
    x: Float[Array, "batch length embed"], rate: float, context: Context
) -> Float[Array, "batch length embed"]:
    if not rate or context.rng_keys is None:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(context.rng_keys)
    return jnp.where(context.as_laid_out(keep), x / (1 - rate), 0)
