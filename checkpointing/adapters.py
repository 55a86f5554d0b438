"""A PEFT adapter as `model.init_from`: the run goes on training it, or begins with it merged into the base."""

import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import PyTree

from ..configs import RunConfig
from ..models.definition import ModelDef
from ..models.hub.peft import AdapterWeights
from ..models.hub.pieces import Index, Place
from ..models.hub.read import on_mesh
from ..models.lora import adapter_of
from ..models.trees import Params, TreePath, flat

# Any other task may compare with the frozen weights, which must then be the model that the user named.
_WITHOUT_REFERENCE = ("pretrain", "sft", "mlm", "classify")


def why_merged(adapter: AdapterWeights, config: RunConfig, definition: ModelDef) -> str | None:
    """None if the run's own adapters can begin as this one."""
    if not (lora := definition.config.lora):
        return "model.lora is not set"
    if config.task.name not in _WITHOUT_REFERENCE:
        return f"it is the reference of the task {config.task.name}"
    if adapter.paths != (adapted := _adapted(definition)).keys():
        return "model.lora has other targets"
    places = ((path, place) for path, stack in adapted.items() for place in np.ndindex(stack))
    if not all(adapter.of_rank(path, place, lora.rank) for path, place in places):
        return f"not all layers have it at model.lora.rank={lora.rank}"
    return None


def first_adapters(adapter: AdapterWeights, definition: ModelDef, like: PyTree) -> Params:
    """Those among `like`. Whatever the two scales, they add what PEFT's do."""
    lora, wanted, found = definition.config.lora, flat(like), {}

    def half(path: TreePath, name: str, stacked: int) -> Params:
        def part(place: Place, index: Index) -> np.ndarray:
            assert lora
            factors = adapter.of_rank(path, place, lora.rank)
            assert factors
            ratio = factors.scale / (lora.alpha / lora.rank) if name == "up" else 1
            return getattr(factors, name)[index].astype(np.float32) * ratio

        return on_mesh(wanted[*adapter_of(path), name], stacked, part)

    for path, stack in _adapted(definition).items():
        for name in (name for name in ("down", "up") if (*adapter_of(path), name) in wanted):
            found[*adapter_of(path), name] = half(path, name, len(stack))
    return unflatten_dict(found)


def _adapted(definition: ModelDef) -> dict[TreePath, tuple[int, ...]]:
    """With the shape of each one's stack."""
    shapes = flat(definition.shapes)
    return {path: like.shape[:-2] for path, like in shapes.items() if (*adapter_of(path), "up") in shapes}
