"""An exponential moving average of the weights."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from ...models.trees import Params


def averaged(average: Params, params: Params, decay: float, steps_done: Int[Array, ""]) -> Params:
    """Debiased as Adam's moments are, so that the initial weights have no part in it."""
    share = (1 - decay) / -jnp.expm1(steps_done * math.log(decay))
    return jax.tree.map(lambda old, new: old + share * (new - old), average, params)
