"""A grouped matmul in Pallas, for NVIDIA GPUs from Ampere on. XLA would multiply every row by every matrix."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Int

from .matmul import Matrices, Sizes, SortedRows
from .triton import Gpu, Tiling, matmul, triton_call

# Tiles of rows that run side by side, so that each matrix is read from memory once for them all.
_NEIGHBOURS = 8
# Pallas multiplies only like types, so gradients take E4M3 too. A scale for each row makes up for its range.
_NARROW = {"fp8": (jnp.float8_e4m3fn, 448), "fp4": (jnp.float8_e4m3fn, 448), "int8": (jnp.int8, 127)}


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def triton_groups(
    x: SortedRows, weights: Matrices, sizes: Sizes, gpu: Gpu, quantise: str | None, flops: float
) -> Array:
    return _times_matrices(x, weights, sizes, gpu, quantise, flops, transposed=False)


def _gradients(gpu: Gpu, quantise: str | None, flops: float, kept: Any, d_out: Array) -> tuple[Any, ...]:
    x, weights, sizes = kept
    dx = _times_matrices(d_out, weights, sizes, gpu, quantise, flops, transposed=True)
    # This sums over rows, whose scales differ, so it stays in 16 bits.
    return dx, _outer_products(x, d_out, sizes, gpu, flops), None


triton_groups.defvjp(lambda *args: (triton_groups.fun(*args), args[:3]), _gradients)


def _times_matrices(
    x: SortedRows,
    weights: Array,
    sizes: Sizes,
    gpu: Gpu,
    quantise: str | None,
    flops: float,
    transposed: bool,
) -> Array:
    dtype, scales = x.dtype, []
    if quantise:  # Tensor cores take 8 bits only with the contracted side last.
        weights, transposed = weights if transposed else weights.mT, True
        (x, weights), scales = zip(_quantised(x, quantise), _quantised(weights, quantise), strict=True)
        if 0 < gpu.capability < 8.9 and x.dtype != jnp.int8:  # Ampere has no fp8.
            x, weights = x.astype(dtype), weights.astype(dtype)
    inputs, outputs = x.shape[1], weights.shape[1 if transposed else 2]
    tiling = _tiling(gpu, x.dtype, len(x), outputs, inputs)
    height, width, depth = tiling.block
    tiles = _tiles(sizes, len(x), height)

    def kernel(tiles_ref: Any, x_ref: Any, weights_ref: Any, scale_refs: Any, out_ref: Any) -> None:
        group, start, stop = (
            tiles_ref[pl.program_id(2) * _NEIGHBOURS + pl.program_id(0), n] for n in range(3)
        )
        rows, columns = _Part(start, height, stop), _Part.number(pl.program_id(1), width, outputs)

        def add(turn: Array, total: Array) -> Array:
            shared = _Part.number(turn, depth, inputs)
            matrix = _load(weights_ref, group, *((columns, shared) if transposed else (shared, columns)))
            return total + matmul(_load(x_ref, rows, shared), matrix, (1, int(transposed)))

        @pl.when(start < stop)
        def _() -> None:
            zeros = jnp.zeros((height, width), jnp.int32 if x.dtype == jnp.int8 else jnp.float32)
            total = jax.lax.fori_loop(0, pl.cdiv(inputs, depth), add, zeros)
            if scale_refs:
                total = total * _load(scale_refs[0], rows)[:, None] * _load(scale_refs[1], group, columns)
            _store(out_ref, total, rows, columns)

    grid = (_NEIGHBOURS, pl.cdiv(outputs, width), len(tiles) // _NEIGHBOURS)
    result = jax.ShapeDtypeStruct((len(x), outputs), dtype)
    return triton_call(kernel, gpu, tiling, flops=flops, grid=grid, out_shape=result)(
        tiles, x, weights, scales
    )


def _outer_products(x: SortedRows, y: Array, sizes: Sizes, gpu: Gpu, flops: float) -> Matrices:
    """For each group, the transpose of its rows of `x` times its rows of `y`."""
    inputs, outputs = x.shape[1], y.shape[1]
    tiling = _tiling(gpu, x.dtype, inputs, outputs, len(x))
    height, width, depth = tiling.block

    def kernel(bounds_ref: Any, x_ref: Any, y_ref: Any, out_ref: Any) -> None:
        down, across = (
            _Part.number(pl.program_id(0), height, inputs),
            _Part.number(pl.program_id(1), width, outputs),
        )
        group = pl.program_id(2)
        start, stop = bounds_ref[group], bounds_ref[group + 1]

        def add(turn: Array, total: Array) -> Array:
            rows = _Part(start + turn * depth, depth, stop)
            return total + matmul(_load(x_ref, rows, down), _load(y_ref, rows, across), (0, 0))

        total = jax.lax.fori_loop(
            0, pl.cdiv(stop - start, depth), add, jnp.zeros((height, width), jnp.float32)
        )
        _store(out_ref, total, group, down, across)

    grid = (pl.cdiv(inputs, height), pl.cdiv(outputs, width), len(sizes))
    result = jax.ShapeDtypeStruct((len(sizes), inputs, outputs), x.dtype)
    bounds = jnp.cumulative_sum(sizes, include_initial=True)
    return triton_call(kernel, gpu, tiling, flops=flops, grid=grid, out_shape=result)(bounds, x, y)


def _tiling(gpu: Gpu, dtype: Any, *sides: int) -> Tiling:
    """For a matmul with these rows, columns and contracted length."""
    most = (128, 256 if gpu.roomy else 128, 128 // dtype.itemsize)
    block = tuple(
        min(max(pl.next_power_of_2(side), 32), limit) for side, limit in zip(sides, most, strict=True)
    )
    return Tiling(block, warps=8 if block[0] * block[1] >= 128**2 else 4, stages=3)


def _tiles(sizes: Sizes, rows: int, height: int) -> Int[Array, "tiles 3"]:
    """The group, first row and end of the group for each tile. No tile spans two groups, and spare ones are empty."""
    counts, stops = -(-sizes // height), sizes.cumsum()
    tile = jnp.arange(pl.cdiv(rows // height + len(sizes), _NEIGHBOURS) * _NEIGHBOURS)
    group = (tile[:, None] >= counts.cumsum()[:-1]).sum(1)
    start = (stops - sizes)[group] + height * (tile - (counts.cumsum() - counts)[group])
    return jnp.stack([group, start, stops[group]], 1)


def _quantised(x: Array, precision: str) -> tuple[Array, Array]:
    """With a scale for each row."""
    dtype, largest = _NARROW[precision]
    scale = jnp.maximum(abs(x).max(-1).astype(jnp.float32) / largest, jnp.finfo(jnp.float32).tiny)
    scaled = jnp.clip(x / scale[..., None], -largest, largest)
    return (scaled.round() if dtype == jnp.int8 else scaled).astype(dtype), scale


class _Part:
    """`size` indices from `start`, less any from `stop` on."""

    def __init__(self, start: Array, size: int, stop: Array | int | None) -> None:
        self.indices = pl.ds(start, size)
        self.inside = None if stop is None else start + jnp.arange(size) < stop

    @classmethod
    def number(cls, number: Array, size: int, length: int) -> "_Part":
        return cls(number * size, size, length if length % size else None)


def _masked(ref: Any, index: tuple[_Part | Array, ...]) -> tuple[Any, Array | None]:
    parts = [each for each in index if isinstance(each, _Part)]
    shape = tuple(part.indices.size for part in parts)
    masks = [
        jax.lax.broadcast_in_dim(p.inside, shape, (n,)) for n, p in enumerate(parts) if p.inside is not None
    ]
    view = ref.at[tuple(each.indices if isinstance(each, _Part) else each for each in index)]
    return view, functools.reduce(jnp.logical_and, masks) if masks else None


def _load(ref: Any, *index: _Part | Array) -> Array:
    view, mask = _masked(ref, index)
    return pltriton.load(view, mask=mask, other=None if mask is None else jnp.zeros(mask.shape, ref.dtype))


def _store(ref: Any, value: Array, *index: _Part | Array) -> None:
    view, mask = _masked(ref, index)
    pltriton.store(view, value.astype(ref.dtype), mask=mask)
