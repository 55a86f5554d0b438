"""Checksums of a state, taken on the devices, where it costs one pass over memory and no storage traffic."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, PyTree, UInt32

from ..models.trees import by_name
from ..sharding.axes import mesh_axes
from ..sharding.layout import Layout
from ..sharding.placement import fetched, in_host_memory, on_device


class StateChecksums(NamedTuple):
    checksums: PyTree[UInt32[Array, ""]]
    """Of each array, and the same on every mesh."""
    finite: Bool[Array, ""]
    fingerprints: UInt32[Array, " devices"]
    """A fingerprint of all that each device holds, in the order of the mesh."""
    outvoted: Bool[Array, " devices"]
    """Whose copy of some array is not that of most who hold it."""

    def by_name(self) -> dict[str, int]:
        """As `meshrun.json` has them."""
        return {name: int(value) for name, value in by_name(jax.device_get(self.checksums)).items()}


class Checksummer:
    """Takes the checksums of any tree, and fetches what is in host memory an array at a time."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.program = functools.cache(self.program)
        self._compiled: dict[Any, Future[Any]] = {}

    def __call__(self, tree: PyTree[Array]) -> StateChecksums:
        arrays, structure = jax.tree.flatten(tree)
        away = [n for n, array in enumerate(arrays) if in_host_memory(array)]
        here = [n for n in range(len(arrays)) if n not in away]
        parts = [self._run([arrays[n] for n in here])] if here else []
        if not away:  # Nothing waits, so the host can start its copies meanwhile.
            return parts[0]._replace(checksums=structure.unflatten(parts[0].checksums))
        for n in away:
            parts.append(jax.device_get(self._run([fetched(arrays[n])])))
        whole = _merged(jax.device_get(parts))
        checksums = dict(zip(here + away, whole.checksums, strict=True))
        return whole._replace(checksums=structure.unflatten(checksums[n] for n in range(len(arrays))))

    def compile_ahead(self, like: PyTree, compile: Callable[..., Future[Any]]) -> None:
        """For the arrays that are on the devices."""
        here = tuple(array for array in jax.tree.leaves(like) if not in_host_memory(array))
        if here not in self._compiled:
            self._compiled[here] = compile(self.program(here), list(here))

    def program(self, like: tuple[jax.ShapeDtypeStruct, ...]) -> Any:
        def checksum_state(arrays: list[Array]) -> StateChecksums:
            return _checksum_state(arrays, like)

        return self._layout.jit(checksum_state, out_shardings=self._layout.sharding())

    def _run(self, arrays: list[Array]) -> StateChecksums:
        like = tuple(map(on_device, arrays))
        return (self._compiled[like].result() if like in self._compiled else self.program(like))(arrays)


def _checksum_state(tree: PyTree, like: PyTree[jax.ShapeDtypeStruct]) -> StateChecksums:
    arrays, places = jax.tree.leaves(tree), [each.sharding for each in jax.tree.leaves(like)]
    mesh, specs = places[0].mesh, [place.spec for place in places]
    checksums = jax.tree.map(checksum, tree)
    # An optimiser may start a scalar, such as its best loss so far, at infinity.
    finite = jnp.stack([jnp.isfinite(x).all() if x.ndim else ~jnp.isnan(x) for x in arrays]).all()
    if mesh.size == 1:
        return StateChecksums(
            checksums, finite, jnp.stack(jax.tree.leaves(checksums)).sum()[None], jnp.zeros(1, bool)
        )
    each_device = PartitionSpec(mesh.axis_names)
    compare = functools.partial(_compare_replicas, specs=specs, mesh=mesh)
    compare = jax.shard_map(compare, in_specs=(specs,), out_specs=each_device, check_vma=False)
    return StateChecksums(checksums, finite, *compare(arrays))


def _merged(parts: list[StateChecksums]) -> StateChecksums:
    """On the host, of checksums of lists of arrays."""
    checksums, finite, fingerprints, outvoted = zip(*parts, strict=True)
    whole: Any = np.all(finite), np.sum(fingerprints, 0, fingerprints[0].dtype), np.any(outvoted, 0)
    return StateChecksums([each for part in checksums for each in part], *whole)


def checksum(array: Array) -> UInt32[Array, ""]:
    """A sum, so shards add up in any order. Each term is a bijection of one element: no single change escapes."""
    return _summed(array, _strides(array.shape))


def chunk_checksum(chunk: np.ndarray, origin: tuple[int, ...], shape: tuple[int, ...]) -> int:
    """Those of an array's chunks add up to its own, modulo 2**32."""
    strides = _strides(shape)
    offset = sum(at * stride for at, stride in zip(origin, strides, strict=True)) % 2**32
    return int(jax.jit(_summed)(chunk, np.array(strides, np.uint32), np.uint32(offset)))


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * 0x9E3779B1 % 2**32 for axis in range(len(shape))]


def _summed(array: Array, strides: Any, offset: Array | None = None) -> UInt32[Array, ""]:
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.itemsize}")).astype(jnp.uint32)
    bits = bits if offset is None else bits + offset
    for axis in range(array.ndim):
        bits += jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis) * jnp.uint32(strides[axis])
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # The odd multipliers of MurmurHash3.
        bits = (bits ^ (bits >> shift)) * jnp.uint32(factor)
    return (bits ^ (bits >> 16)).sum(dtype=jnp.uint32)


def _compare_replicas(
    shards: list[Array], specs: list[PartitionSpec], mesh: Mesh
) -> tuple[UInt32[Array, " 1"], Bool[Array, " 1"]]:
    by_replicas = defaultdict(list)
    for shard, spec in zip(shards, specs, strict=True):
        copies = tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis not in mesh_axes(*spec))
        by_replicas[copies].append(checksum(shard))
    fingerprints = {copies: jnp.stack(each).sum() for copies, each in by_replicas.items()}
    outvoted = jnp.zeros(1, bool)
    for copies, mine in fingerprints.items():
        if copies:
            outvoted |= (jax.lax.all_gather(mine, copies) == mine).mean() <= 0.5
    return jnp.stack([*fingerprints.values()]).sum()[None], outvoted
