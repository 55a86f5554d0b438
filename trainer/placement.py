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

    def to_live(self, array: Array) -> Array:
        return self._pin(arrange(self._pin(array), self.pipeline)) if self.pipeline else array

    def to_stored(self, array: Array) -> Array:
        array = self.on_device(array)
        return unarrange(self._pin(array), self.pipeline) if self.pipeline else array

    def on_device(self, array: Array) -> Array:
        offloaded = self.live.sharding.memory_kind == "pinned_host"
        return jax.device_put(array, self.live.sharding.with_memory_kind("device")) if offloaded else array

    def _pin(self, array: Array) -> Array:
        """Layers change places while no device boundary runs between them."""
        return jax.lax.with_sharding_constraint(array, self.stored.sharding)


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
        # In natural order the layers need not divide among the stages, which split the width instead.
        stored = layout.place(array, tuple(None if a == "layers" else a for a in axes), (*spread, "stage"))
        shape = (plan.slots, *array.shape[1:]) if plan else array.shape
        sharding = layout.sharding(axes, shape, spread)
        if host and "embed" in axes:  # Counters and vectors are not worth a transfer.
            sharding = sharding.with_memory_kind("pinned_host")
        return Place(stored, jax.ShapeDtypeStruct(shape, array.dtype, sharding=sharding), plan)

    return jax.tree.map(place, shapes, axes)


def live_form(places: PyTree[Place]) -> PyTree:
    return jax.tree.map(lambda place: place.live, places)


def stored_form(places: PyTree[Place]) -> PyTree:
    return jax.tree.map(lambda place: place.stored, places)


def shardings(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array.sharding, tree)
