"""Experts over a mesh. Shards along `expert` pool their tokens, and each runs its own experts on the pool.

An all-to-all would send less, but to drop no token it needs the same buffers, and a ragged collective that
only some back ends have.
"""

from collections.abc import Callable, Sequence

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from .axes import STREAM, Axes, constrain, mesh_axes, on_one_device, spec


def over_experts(
    run: Callable[..., Array],
    x: Float[Array, "batch length embed"],
    choices: Int[Array, "batch length k"],
    gates: Float[Array, "batch length k"],
    weights: Sequence[Array],
    axes: Sequence[Axes],
) -> Float[Array, "batch length embed"]:
    """Calls `run(x, choices, gates, *weights)`, with choices counted from the first expert of the shard."""
    if on_one_device():
        return run(x, choices, gates, *weights)
    rows = spec(("batch", "length"), x.shape[:2])
    specs = [
        spec(tuple(None if axis == "embed" else axis for axis in each), weight.shape)
        for weight, each in zip(weights, axes, strict=True)
    ]
    pooled = tuple(name for name in mesh_axes(specs[0][0]) if name in mesh_axes(*rows))
    partial = tuple(name for name in mesh_axes(*specs[0]) if name not in pooled)

    def local(tokens: tuple[Array, Array, Array], weights: Sequence[Array]) -> Array:
        x, choices, gates = jax.lax.all_gather(tokens, pooled, tiled=True) if pooled else tokens
        first = len(weights[0]) * jax.lax.axis_index(specs[0][0]) if specs[0][0] else 0
        y = run(x, choices - first, gates, *weights)
        return (jax.lax.psum_scatter(y, pooled, tiled=True) if pooled else y)[None]

    parts = jax.shard_map(
        local, in_specs=(rows, specs), out_specs=PartitionSpec(partial or None, *rows), check_vma=False
    )
    return constrain(parts((x, choices, gates), list(weights)).sum(0), *STREAM)
