"""Takes a state between its two forms, and audits it, with never more than one array of it on a device twice."""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import jax
from jaxtyping import Array, PyTree

from ..sharding.layout import Layout
from .checkpoint.audit import Audit, audit, merged
from .placement import Place, in_host_memory, on_device, stored_form


class Forms:
    """Its programs are kept by shape and sharding, so a weight shares them with its optimiser state."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._converter, self._auditor = functools.cache(self._converter), functools.cache(self._auditor)
        self._compiled: dict[Any, Future[Any]] = {}

    def to_stored[T](self, places: PyTree[Place], live: T, *, consume: bool = False) -> T:
        """Unless the live arrays are consumed, those that had to be rearranged come back in host memory."""
        return jax.tree.map(
            lambda place, x: self._convert(Place.to_stored, place, x, consume, park=not consume), places, live
        )

    def to_live[T](self, places: PyTree[Place], stored: T, *, consume: bool = True) -> T:
        return jax.tree.map(lambda place, x: self._convert(Place.to_live, place, x, consume), places, stored)

    def audit(self, tree: PyTree[Array]) -> Audit:
        arrays, structure = jax.tree.flatten(tree)
        away = [n for n, array in enumerate(arrays) if in_host_memory(array)]
        here = [n for n in range(len(arrays)) if n not in away]
        parts = [self._audited([arrays[n] for n in here])] if here else []
        if not away:  # Nothing waits, so the host can start its copies meanwhile.
            return parts[0]._replace(checksums=structure.unflatten(parts[0].checksums))
        for n in away:
            parts.append(jax.device_get(self._audited([_fetched(arrays[n])])))
        whole = merged(jax.device_get(parts))
        checksums = dict(zip(here + away, whole.checksums, strict=True))
        return whole._replace(checksums=structure.unflatten(checksums[n] for n in range(len(arrays))))

    def compile_audit(self, like: PyTree, compiling: Callable[..., Future[Any]]) -> None:
        """Ahead of its first use, for the arrays that are on the devices."""
        here = [array for array in jax.tree.leaves(like) if not in_host_memory(array)]
        self._compiled[tuple(here)] = compiling(self._auditor(tuple(here)), here)

    def programs(self, places: PyTree[Place]) -> Iterator[tuple[Any, tuple[Any, ...], list[Any]]]:
        """Of a save and a restore: each with its arguments, and those of them that the live state doesn't hold."""
        distinct = dict.fromkeys(jax.tree.leaves(places))
        moved = [place for place in distinct if place.pipeline or in_host_memory(place.live)]
        here = stored_form([place for place in jax.tree.leaves(places) if place not in moved])
        yield self._auditor(tuple(here)), (here,), []
        for place in moved:
            live, stored = on_device(place.live), on_device(place.stored)
            yield self._auditor((stored,)), ([stored],), [stored]
            if place.pipeline:
                fetched = in_host_memory(place.live)
                yield self._converter(Place.to_stored, place), (live,), [live] if fetched else []
                yield self._converter(Place.to_live, place), (stored,), [stored] if fetched else []

    def _audited(self, arrays: list[Array]) -> Audit:
        like = tuple(map(on_device, arrays))
        return (self._compiled[like].result() if like in self._compiled else self._auditor(like))(arrays)

    def _convert(
        self, method: Callable[..., Array], place: Place, x: Array, consume: bool, park: bool = False
    ) -> Array:
        if not place.pipeline:
            return x
        result = self._converter(method, place)(_fetched(x))
        if park or in_host_memory(place.live):
            result = _mover(result.sharding.with_memory_kind("pinned_host"))(result)
        result.block_until_ready()  # Or the next array's buffers would be taken before this one's are free.
        if consume:
            x.delete()
        return result

    def _converter(self, method: Callable[..., Array], place: Place) -> Any:
        result = place.live if method is Place.to_live else place.stored
        return self._layout.jit(lambda x: method(place, x), out_shardings=on_device(result).sharding)

    def _auditor(self, like: tuple[jax.ShapeDtypeStruct, ...]) -> Any:
        # A GPU's kernels add in no fixed order unless they are told to.
        ordered = "--xla_gpu_deterministic_ops=true" in os.environ.get("XLA_FLAGS", "")
        exact = ordered or self._layout.device.platform != "gpu"

        def audit_state(arrays: list[Array]) -> Audit:
            return audit(arrays, like, exact)

        return self._layout.jit(audit_state, out_shardings=self._layout.sharding())


def _fetched(array: Array) -> Array:
    return _mover(on_device(array).sharding)(array) if in_host_memory(array) else array


@functools.cache
def _mover(sharding: jax.sharding.Sharding) -> Any:
    """Compiled, because the CPU back end cannot move a step's offloaded results in any other way."""
    return jax.jit(lambda array: jax.device_put(array, sharding), out_shardings=sharding)
