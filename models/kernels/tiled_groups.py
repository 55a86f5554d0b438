"""A grouped matmul for the CPU, where XLA would multiply every row by every matrix.

It loops over the groups that have rows, and within each over tiles of rows: tall ones, which multiply fastest,
then shorter ones for what is left.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...runtime.annotations import stating_trips
from .matmul import Matrices, Sizes, SortedRows

# Taller tiles are hardly faster. A tile costs about 20 rows more than its height, so shorter ones save nothing.
_TALLEST, _SHORTEST = 256, 32


class _Tile(NamedTuple):
    first: Int[Array, ""]
    inside: Bool[Array, "height 1"]
    """The rows that are the tile's to compute."""

    def of(self, rows: Float[Array, "rows n"]) -> Float[Array, "height n"]:
        return jax.lax.dynamic_slice_in_dim(rows, self.first, len(self.inside), allow_negative_indices=False)

    def put(self, values: Float[Array, "height n"], rows: Float[Array, "rows n"]) -> Float[Array, "rows n"]:
        values = jnp.where(self.inside, values, self.of(rows))
        return jax.lax.dynamic_update_slice_in_dim(rows, values, self.first, 0, allow_negative_indices=False)


type _OverTiles = Callable[[Callable[[_Tile, Array], Array], Array], Array]


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def tiled_groups(
    x: SortedRows, weights: Matrices, sizes: Sizes, even_load: float
) -> Float[Array, "rows outputs"]:
    return _times_matrices(x, weights, sizes, even_load, transposed=False)


def _gradients(even_load: float, kept: Any, d_out: Array) -> tuple[SortedRows, Matrices, None]:
    x, weights, sizes = kept
    dx = _times_matrices(d_out, weights, sizes, even_load, transposed=True)
    return dx, _outer_products(x, d_out, sizes, even_load), None


tiled_groups.defvjp(lambda *args: (tiled_groups.fun(*args), args[:3]), _gradients)


def _times_matrices(x: SortedRows, weights: Array, sizes: Sizes, even_load: float, transposed: bool) -> Array:
    def one_group(group: Array, over_tiles: _OverTiles, out: Array) -> Array:
        matrix = weights[group]
        return over_tiles(
            lambda tile, out: tile.put(jnp.tensordot(tile.of(x), matrix, (1, int(transposed))), out), out
        )

    zeros = jnp.zeros_like(x, shape=(len(x), weights.shape[1 if transposed else 2]))
    return _over_groups(one_group, zeros, sizes, len(x), even_load)


def _outer_products(x: SortedRows, y: Array, sizes: Sizes, even_load: float) -> Matrices:
    """For each group, the transpose of its rows of `x` times its rows of `y`."""
    shape = (x.shape[1], y.shape[1])

    def add(tile: _Tile, total: Array) -> Array:
        # Both are masked, since zero times NaN is NaN.
        left, right = (jnp.where(tile.inside, tile.of(rows), 0) for rows in (x, y))
        return total + jnp.tensordot(left, right, (0, 0), preferred_element_type=jnp.float32)

    def one_group(group: Array, over_tiles: _OverTiles, out: Array) -> Array:
        total = over_tiles(add, jnp.zeros_like(x, jnp.float32, shape))
        return jax.lax.dynamic_update_index_in_dim(out, total.astype(out.dtype), group, 0)

    return _over_groups(one_group, jnp.zeros_like(x, shape=(len(sizes), *shape)), sizes, len(x), even_load)


def _over_groups(
    one_group: Callable[[Array, _OverTiles, Array], Array],
    out: Array,
    sizes: Sizes,
    rows: int,
    even_load: float,
) -> Array:
    heights, bounds = _heights(rows, len(sizes)), jnp.cumulative_sum(sizes, include_initial=True)
    (used,) = jnp.nonzero(sizes, size=len(sizes))

    def visit(turn: Array, out: Array) -> Array:
        group = used[turn]
        return one_group(
            group, functools.partial(_over_tiles, heights, rows, bounds[group], bounds[group + 1]), out
        )

    with stating_trips(even_load / heights[0]):  # Each trip is counted as one tall tile.
        return jax.lax.fori_loop(0, jnp.count_nonzero(sizes), visit, out)


def _over_tiles(
    heights: list[int],
    rows: int,
    start: Array,
    stop: Array,
    update: Callable[[_Tile, Array], Array],
    carry: Array,
) -> Array:
    def fits(height: int, state: tuple[Array, Array]) -> Array:
        """Less than one shortest tile is wasted."""
        return stop - state[0] > height - heights[-1]

    def visit(height: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, carry = state
        first = jnp.minimum(start, rows - height)  # At the buffer's end, a tile reaches back.
        row = first + jnp.arange(height)[:, None]
        return start + height, update(_Tile(first, (start <= row) & (row < stop)), carry)

    state = start, carry
    for height in heights:
        with stating_trips(height == heights[0]):
            state = jax.lax.while_loop(
                functools.partial(fits, height), functools.partial(visit, height), state
            )
    return state[1]


def _heights(rows: int, groups: int) -> list[int]:
    """Up to three, as each is compiled apart. The first holds a group of even size, if `_TALLEST` allows."""
    most = min(_TALLEST, rows, max(2 * rows // groups, 1))
    tallest = 1 << most.bit_length() - 1
    return [tallest, *(height for height in (tallest // 2, tallest // 4) if height >= _SHORTEST)]
