"""Data parallelism under gradient accumulation or a pipeline: puts off the sum of gradients over shards of the batch.

XLA sums a weight's gradient across devices as soon as it has it, so at every turn of a loop. With the shards
as a dimension of the arrays, each keeps a gradient of its own, and they are summed once, after the loop.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

from .axes import Axes, constrain, ignoring, rows_first, shard_count, spec


def replica_axes(*names: str) -> tuple[str, ...]:
    """Those of these mesh axes that have several devices. They must be the first that split the batch."""
    return tuple(name for name in names if jax.sharding.get_abstract_mesh().shape.get(name, 1) > 1)


def per_replica(
    function: Callable[..., PyTree], names: tuple[str, ...], rows: PyTree, *copies: PyTree
) -> PyTree:
    """`function(rows, *copies)` on each replica's rows, as if the mesh had no such axes. Results are stacked."""

    def split(x: Array) -> Array:
        return _stacked(x.reshape(shard_count(names), -1, *x.shape[1:]), rows_first(x), names, loose=True)

    def replica(*args: PyTree) -> PyTree:
        with ignoring(names):
            return function(*args)

    return jax.vmap(replica, spmd_axis_name=names)(jax.tree.map(split, rows), *copies)


def copy_per_replica(weight: Array, axes: Axes, names: tuple[str, ...]) -> Array:
    """An axis at a time, so that the gradient is scattered along a later one before it crosses an earlier one."""
    copies = constrain(weight, *axes)[None]
    for count, name in enumerate(names, 1):
        copies = _stacked(jnp.repeat(copies, shard_count(name), axis=0), axes, names[:count])
    return copies


def _stacked(x: Array, axes: Axes, names: tuple[str, ...], loose: bool = False) -> Array:
    with ignoring(names):
        each = spec(axes, x.shape[1:])
    rest = [PartitionSpec.UNCONSTRAINED] * (len(each) - 1) if loose else each[1:]
    return jax.lax.with_sharding_constraint(x, PartitionSpec(names, *each[:1], *rest))
