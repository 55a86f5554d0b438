"""Each of Hugging Face's tensors, with the parts of our weights that it holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..definition import ModelDef
from ..families.hub_names import Names, Tensor
from ..trees import TreePath, dotted


class HubTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    layout: Tensor
    paths: tuple[TreePath, ...]
    place: tuple[int, ...]
    """In each of those weights' stack of layers, then of experts."""
    part_shapes: tuple[tuple[int, ...], ...]
    """Of what lies there, without the rows that pad the vocabulary."""

    def split(self, tensor: np.ndarray) -> list[np.ndarray]:
        """Views, so that nothing is read yet."""
        layout, shapes = self.layout, [_turned_shape(self.layout, shape) for shape in self.part_shapes]
        whole = np.moveaxis(tensor.reshape(_joined_shape(layout, shapes)), layout.axis, 0)
        if layout.interleaved:
            parts = [whole[first :: len(shapes)] for first in range(len(shapes))]
        else:
            parts = np.split(whole, np.cumsum([shape[layout.axis] for shape in shapes[:-1]], dtype=int))
        return [_turned(layout, np.moveaxis(part, 0, layout.axis)) for part in parts]

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        tensor = np.empty(self.shape, parts[0].dtype)
        for view, part in zip(self.split(tensor), parts, strict=True):
            view[...] = part
        return tensor


def hub_tensors(
    definition: ModelDef, paths: Iterable[TreePath], names: Names | None = None
) -> Iterator[HubTensor]:
    """Those that hold these weights. Weights that share a tensor must all be among them."""
    layouts = {path: (names or definition.names).find(dotted(path)) for path in paths}
    sharing = defaultdict(list)
    for path in sorted(layouts, key=lambda path: layouts[path].part):
        sharing[layouts[path].name, definition.layers_of(path)].append(path)
    for (name, layers), group in sharing.items():
        layout, stacked = layouts[group[0]], name.count("{}")
        shapes = [definition.unpadded_shape(path) for path in group]
        parts = tuple(shape[stacked:] for shape in shapes)
        whole = _joined_shape(layout, [_turned_shape(layout, shape) for shape in parts])
        whole = layout.shape(definition.config, *whole) if layout.shape else whole
        for index in np.ndindex(shapes[0][:stacked]):
            numbers = (layers[index[0]], *index[1:]) if index else ()
            yield HubTensor(name.format(*numbers), whole, layout, tuple(group), index, parts)


def _turned(layout: Tensor, part: np.ndarray) -> np.ndarray:
    return part.mT if layout.transposed and part.ndim > 1 else part


def _turned_shape(layout: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *shape[:-3:-1]) if layout.transposed else shape


def _joined_shape(layout: Tensor, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    joined = list(shapes[0])
    joined[layout.axis] = sum(shape[layout.axis] for shape in shapes)
    return tuple(joined)
