"""A model laid out on a mesh. It holds no weights, optimiser or task, and so works for devices that are not here."""

from collections.abc import Sequence
from typing import Any, Self

from jaxtyping import PyTree

from ..configs.schema import RunConfig
from ..planner.search import layout_for_devices
from ..sharding.axes import Axes
from ..sharding.layout import Layout, domain_count
from ..sharding.placement import place_tree
from .compute import choose_compute
from .definition import ModelDef


class ShardedModel:
    def __init__(self, config: RunConfig, layout: Layout) -> None:
        self.config, self.layout, self.jit = config, layout, layout.jit
        self.compute, self.notes = choose_compute(config, layout)
        self.definition = ModelDef(config.model)
        self.placements: Any = self.place(self.definition.shapes, self.definition.axes)
        """Where each weight lies. `trained` leaves out the frozen ones."""
        self.trained: Any = self.definition.trained(self.placements)

    @classmethod
    def on(cls, config: RunConfig, devices: Sequence[Any], at_hand: bool = True) -> Self:
        """The planner fills in what the config leaves to it."""
        config = layout_for_devices(config, devices[0].device_kind, len(devices), domain_count(devices))
        return cls(config, Layout.of(config.mesh_on(len(devices)), devices, at_hand))

    def place(self, shapes: PyTree, axes: PyTree[Axes], **options: bool) -> Any:
        return place_tree(shapes, axes, self.layout, self.compute.pipeline, **options)
