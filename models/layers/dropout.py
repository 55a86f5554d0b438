import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..context import Context


def dropout(
    x: Float[Array, "batch length embed"], rate: float, context: Context
) -> Float[Array, "batch length embed"]:
    if not rate or context.keys is None:
        return x
    keep = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, x.shape[1:]))(context.keys)
    return jnp.where(context.as_laid_out(keep), x / (1 - rate), 0)
