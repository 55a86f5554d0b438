"""The two forms of an array: live, as the step wants it, and stored, as a checkpoint has it on any mesh.

They differ only under pipeline parallelism, which pads and permutes the layers.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, PyTree

from ..configs.pipeline import Pipeline
from .axes import Axes
from .layout import Layout, jit_on
from .pipeline_parallel import arrange, unarrange


@dataclass(frozen=True)
class Placement:
    """Where one array lies in each form."""

    stored: jax.ShapeDtypeStruct
    live: jax.ShapeDtypeStruct
    pipeline: Pipeline | None
    """Without one, the two forms are the same."""

    def to_live(self, array: Array) -> Array:
        return self._pin(arrange(self._pin(array), self.pipeline)) if self.pipeline else array

    def to_stored(self, array: Array) -> Array:
        return unarrange(self._pin(array), self.pipeline) if self.pipeline else array

    def on_device(self, array: Array) -> Array:
        return jax.device_put(array, on_device(self.live).sharding) if in_host_memory(self.live) else array

    def _pin(self, array: Array) -> Array:
        """Layers change places while no device boundary runs between them."""
        return jax.lax.with_sharding_constraint(array, on_device(self.stored).sharding)


def in_host_memory(array: Any) -> bool:
    return array.sharding.memory_kind == "pinned_host"


def on_device(array: Any) -> jax.ShapeDtypeStruct:
    """Its shape, type and sharding, were it in the devices' own memory."""
    sharding = array.sharding.with_memory_kind("device") if in_host_memory(array) else array.sharding
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def place_tree(
    shapes: PyTree,
    axes: PyTree[Axes],
    layout: Layout,
    pipeline: Pipeline | None,
    *,
    zero: bool = False,
    host: bool = False,
    natural_order: bool = False,
) -> PyTree[Placement]:
    """`zero` also splits along `data`, `host` offloads, and `natural_order` makes the live form the stored one."""
    spread = ("data",) if zero else ()

    def place(array: Any, axes: Axes) -> Placement:
        plan = pipeline if "layers" in axes else None
        live = stored = layout.place(array, axes, spread)
        if plan:
            slots = array.shape[0] // plan.layers * plan.slots
            live = layout.place(array.update(shape=(slots, *array.shape[1:])), axes, spread)
            # In natural order the layers need not divide among the stages, which split the width instead.
            stored = layout.place(
                array, tuple(None if a == "layers" else a for a in axes), (*spread, "stage")
            )
        if host and "embed" in axes:  # Counters and vectors are not worth a transfer.
            stored, live = (
                x.update(sharding=x.sharding.with_memory_kind("pinned_host")) for x in (stored, live)
            )
        return Placement(stored, stored, None) if natural_order else Placement(stored, live, plan)

    return jax.tree.map(place, shapes, axes)


def live_shapes(placements: PyTree[Placement]) -> PyTree:
    return jax.tree.map(lambda placement: placement.live, placements)


def stored_shapes(placements: PyTree[Placement]) -> PyTree:
    return jax.tree.map(lambda placement: placement.stored, placements)


def shardings(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array.sharding, tree)


def to_stored[T](placements: PyTree[Placement], live: T, *, consume: bool = False) -> T:
    """Unless the live arrays are consumed, those that had to be rearranged come back in host memory."""
    convert = functools.partial(_convert, Placement.to_stored, consume=consume, park=not consume)
    return jax.tree.map(convert, placements, live)


def to_live[T](placements: PyTree[Placement], stored: T, *, consume: bool = True) -> T:
    return jax.tree.map(functools.partial(_convert, Placement.to_live, consume=consume), placements, stored)


@functools.lru_cache(256)
def converter(method: Callable[..., Array], placement: Placement) -> Any:
    """Kept by shape and sharding, so that a weight shares it with its optimiser state."""
    result: Any = on_device(placement.live if method is Placement.to_live else placement.stored).sharding
    return jit_on(result.mesh, lambda x: method(placement, x), out_shardings=result)


def fetched(array: Array) -> Array:
    return _mover(on_device(array).sharding)(array) if in_host_memory(array) else array


def _convert(
    method: Callable[..., Array], placement: Placement, x: Array, consume: bool, park: bool = False
) -> Array:
    """An array at a time, so that a device never holds more than one twice."""
    if not placement.pipeline:
        return x
    result = converter(method, placement)(fetched(x))
    if park or in_host_memory(placement.live):
        result = _mover(result.sharding.with_memory_kind("pinned_host"))(result)
    result.block_until_ready()  # Or the next array's buffers would be taken before this one's are free.
    if consume:
        x.delete()
    return result


@functools.cache
def _mover(sharding: jax.sharding.Sharding) -> Any:
    """Compiled, because the CPU back end cannot move a step's offloaded results in any other way."""
    return jax.jit(lambda array: jax.device_put(array, sharding), out_shardings=sharding)
