"""The experts' matmul: the first `sizes[0]` rows times the first matrix, and so on.

Rows beyond the last group may hold anything, in the operands, the result and the gradients alike.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...runtime.annotations import stating_flops
from ..context import ComputeOptions
from .attention.blocks import filled
from .matmul import Matrices, Sizes, SortedRows
from .tiled_groups import tiled_groups
from .unbatched import unbatched

_MEGABLOX_TILES = (512, 1024, 1024)  # MaxText's, for 16 bits.


def grouped_matmul(
    x: SortedRows, weights: Matrices, sizes: Sizes, compute: ComputeOptions, even_load: float
) -> Float[Array, "rows outputs"]:
    """`even_load` is how many rows the groups usually hold. Only the count of FLOPs depends on it."""
    flops = 2 * even_load * math.prod(weights.shape[1:])
    match compute.grouped_matmul:
        case "pallas":
            from .triton import Gpu
            from .triton_groups import triton_groups

            return triton_groups(x, weights, sizes, Gpu(compute.capability), compute.quantise, flops)
        case "megablox":
            kernel = functools.partial(_megablox, interpret=compute.platform == "cpu")
        case _ if compute.platform == "cpu" and not compute.quantise:
            kernel = functools.partial(tiled_groups, even_load=even_load)
        case _:
            kernel = functools.partial(_ragged_dot, quantise=compute.quantise)
    with stating_flops(flops):
        return unbatched(kernel, bilinear=True)(x, weights, sizes)


def _megablox(x: SortedRows, weights: Matrices, sizes: Sizes, *, interpret: bool) -> Array:
    from jax.experimental.pallas.ops.tpu.megablox import gmm

    # The same tiles serve the backward pass, where inputs and outputs change places.
    sides = (len(x), *[min(weights.shape[1:])] * 2)
    tiles = tuple(
        min(most * 2 // x.dtype.itemsize, math.ceil(side / 128) * 128)
        for most, side in zip(_MEGABLOX_TILES, sides, strict=True)
    )
    return gmm(filled(x, tiles[0], axis=0), weights, sizes, x.dtype, tiles, None, None, False, interpret)[
        : len(x)
    ]


def _ragged_dot(x: SortedRows, weights: Matrices, sizes: Sizes, *, quantise: str | None) -> Array:
    if not quantise:
        return jax.lax.ragged_dot(x, weights, sizes)
    from .quantised import quantised_groups

    used = (jnp.arange(len(x)) < sizes.sum())[:, None]  # The scale of a column is taken over all rows.
    return jnp.where(used, quantised_groups(jnp.where(used, x, 0), weights, sizes, quantise), 0)
