"""Products of activations and weights, plain or quantised."""

import functools

import jax
from jaxtyping import Array, Float, Int

from ...sharding.axes import on_one_device
from .unbatched import unbatched


def project(
    x: Float[Array, "batch length inputs"], weight: Float[Array, "outputs inputs"], quantise: str | None
) -> Float[Array, "batch length outputs"]:
    # With two row axes XLA's CPU back end transposes the activations to get the weight's gradient.
    # On a mesh they must stay apart, since both may be sharded.
    rows = x.reshape(-1, x.shape[-1]) if on_one_device() else x
    dimensions = (((rows.ndim - 1,), (1,)), ((), ()))
    if quantise:
        from .quantised import quantised_product

        return quantised_product(rows, weight, dimensions, quantise).reshape(*x.shape[:-1], -1)
    return jax.lax.dot_general(rows, weight, dimensions).reshape(*x.shape[:-1], -1)


def project_groups(
    x: Float[Array, "rows inputs"],
    weights: Float[Array, "groups inputs outputs"],
    sizes: Int[Array, " groups"],
    quantise: str | None,
) -> Float[Array, "rows outputs"]:
    """The first `sizes[0]` rows times the first matrix, and so on."""
    product = jax.lax.ragged_dot
    if quantise:
        from .quantised import quantised_groups

        product = functools.partial(quantised_groups, precision=quantise)
    return unbatched(product, bilinear=True)(x, weights, sizes)
