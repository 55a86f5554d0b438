"""The two forms of a state: live, as the step wants it, and stored, as a checkpoint has it on any mesh."""

from dataclasses import dataclass
from typing import Any

import jax
from jaxtyping import Array, PyTree

from ..configs.pipeline import Pipeline
from ..sharding.axes import Axes
from ..sharding.layout import Layout
from ..sharding.pipeline import arrange, unarrange


@dataclass(frozen=True)
class Place:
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
) -> PyTree[Place]:
    spread = ("data",) if zero else ()

    def place(array: Any, axes: Axes) -> Place:
        plan = pipeline if "layers" in axes else None
        live = stored = layout.place(array, axes, spread)
        if plan:
            live = layout.place(array.update(shape=(plan.slots, *array.shape[1:])), axes, spread)
            # In natural order the layers need not divide among the stages, which split the width instead.
            stored = layout.place(
                array, tuple(None if a == "layers" else a for a in axes), (*spread, "stage")
            )
        if host and "embed" in axes:  # Counters and vectors are not worth a transfer.
            stored, live = (
                x.update(sharding=x.sharding.with_memory_kind("pinned_host")) for x in (stored, live)
            )
        return Place(stored, live, plan)

    return jax.tree.map(place, shapes, axes)


def live_form(places: PyTree[Place]) -> PyTree:
    return jax.tree.map(lambda place: place.live, places)


def stored_form(places: PyTree[Place]) -> PyTree:
    return jax.tree.map(lambda place: place.stored, places)


def shardings(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array.sharding, tree)
