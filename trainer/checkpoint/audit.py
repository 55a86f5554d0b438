"""Checksums of a state, taken on the devices, where it costs one pass over memory and no storage traffic."""

import functools
import math
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, PyTree, Shaped, UInt32

from ...sharding.axes import mesh_axes

# Where kernels add in no fixed order, honest results differ by rounding, and this much is forgiven.
_TOLERANCE = 1e-3


class Audit(NamedTuple):
    checksums: PyTree[UInt32[Array, ""]]
    """Of each array, and the same on every mesh."""
    finite: Bool[Array, ""]
    prints: Shaped[Array, " devices"]
    """A fingerprint of all that each device holds, in the order of the mesh."""
    outvoted: Bool[Array, " devices"]
    """Whose copy of some array is not that of most who hold it."""


def audit(tree: PyTree, like: PyTree[jax.ShapeDtypeStruct], exact: bool) -> Audit:
    arrays, places = jax.tree.leaves(tree), [each.sharding for each in jax.tree.leaves(like)]
    mesh, specs = places[0].mesh, [place.spec for place in places]
    checksums = jax.tree.map(checksum, tree)
    finite = jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()
    if mesh.size == 1 and exact:
        return Audit(checksums, finite, jnp.stack(jax.tree.leaves(checksums)).sum()[None], jnp.zeros(1, bool))
    each_device = PartitionSpec(mesh.axis_names)
    compare = functools.partial(_compare_replicas, specs=specs, mesh=mesh, exact=exact)
    compare = jax.shard_map(compare, in_specs=(specs,), out_specs=each_device, check_vma=False)
    return Audit(checksums, finite, *compare(arrays))


def merged(parts: list[Audit]) -> Audit:
    """On the host, of audits of lists of arrays."""
    checksums, finite, prints, outvoted = zip(*parts, strict=True)
    whole: Any = np.all(finite), np.sum(prints, 0, prints[0].dtype), np.any(outvoted, 0)
    return Audit([each for part in checksums for each in part], *whole)


def checksum(array: Array) -> UInt32[Array, ""]:
    """A sum, so shards add up in any order. Each term is a bijection of one element: no single change escapes."""
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.itemsize}")).astype(jnp.uint32)
    for axis in range(array.ndim):
        stride = math.prod(array.shape[axis + 1 :]) * 0x9E3779B1 % 2**32
        bits += jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis) * jnp.uint32(stride)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # The odd multipliers of MurmurHash3.
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return (bits ^ (bits >> 16)).sum(dtype=jnp.uint32)


def agree(a: Shaped[Array, " n"], b: Shaped[Array, "*n"]) -> Bool[Array, " n"]:
    """Whether fingerprints match."""
    return a == b if a.dtype == jnp.uint32 else abs(a - b) <= _TOLERANCE * abs(b)


def _compare_replicas(
    shards: list[Array], specs: list[PartitionSpec], mesh: Mesh, exact: bool
) -> tuple[Shaped[Array, " 1"], Bool[Array, " 1"]]:
    by_replicas = defaultdict(list)
    for shard, spec in zip(shards, specs, strict=True):
        copies = tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis not in mesh_axes(*spec))
        by_replicas[copies].append(checksum(shard) if exact else abs(shard).sum(dtype=jnp.float32))
    prints = {copies: jnp.stack(each).sum() for copies, each in by_replicas.items()}
    outvoted = jnp.zeros(1, bool)
    for copies, mine in prints.items():
        if copies:
            outvoted |= agree(jax.lax.all_gather(mine, copies), mine).mean() <= 0.5
    return jnp.stack([*prints.values()]).sum()[None], outvoted
