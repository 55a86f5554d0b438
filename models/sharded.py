"""A model laid out on a mesh. It holds no weights, optimiser or task, and so works for devices that are not here."""

from collections.abc import Sequence
from typing import Any, Self

from jaxtyping import PyTree

from ..configs.model import ModelConfig
from ..configs.model.lora import Storage
from ..configs.schema import RunConfig
from ..planner.search import layout_for_devices
from ..sharding.axes import Axes
from ..sharding.layout import Layout, domain_count
from ..sharding.placement import place_tree
from .compute import choose_compute
from .definition import ModelDef

# Among a run's frozen weights, those of its other models lie under this key, by name.
OTHERS = "other_models"


class ShardedModel:
    def __init__(self, config: RunConfig, layout: Layout, storage: Storage = "f32") -> None:
        self.config, self.layout, self.jit = config, layout, layout.jit
        self.definition = ModelDef(config.model, storage)
        self.compute, self.notes = choose_compute(config, layout, self.definition.storage)
        self.placements: Any = self.place(self.definition.held_shapes, self.definition.held_axes)
        """Where each weight lies. `trained` leaves out the frozen ones."""
        self.trained: Any = self.definition.trained(self.placements)
        self.others: dict[str, ShardedModel] = {}
        """The frozen models that the run's task has asked for, such as a teacher."""

    @classmethod
    def on(cls, config: RunConfig, devices: Sequence[Any], at_hand: bool = True) -> Self:
        """The planner fills in what the config leaves to it."""
        config = layout_for_devices(config, devices[0].device_kind, len(devices), domain_count(devices))
        return cls(config, Layout.of(config.mesh_on(len(devices)), devices, at_hand))

    def beside(self, model: ModelConfig, storage: Storage = "f32") -> "ShardedModel":
        """Another model on the same devices."""
        return ShardedModel(self.config.model_copy(update={"model": model}), self.layout, storage)

    def frozen(self, reference: bool = False) -> Any:
        """Where all that the run never changes lies."""
        others = (
            {OTHERS: {name: each.placements for name, each in self.others.items()}} if self.others else {}
        )
        return self.definition.frozen(self.placements, reference) | others

    def place(self, shapes: PyTree, axes: PyTree[Axes], **options: bool) -> Any:
        return place_tree(shapes, axes, self.layout, self.compute.pipeline, **options)
