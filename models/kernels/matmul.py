"""The product of activations and a weight."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ...sharding.axes import on_one_device


def project(
    x: Float[Array, "batch length inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "batch length outputs"]:
    # With two row axes XLA's CPU back end transposes the activations to get the weight's gradient.
    # On a mesh they must stay apart, since both may be sharded.
    rows = x.reshape(-1, x.shape[-1]) if on_one_device() else x
    return jnp.einsum("...i,oi->...o", rows, weight).reshape(*x.shape[:-1], -1)
