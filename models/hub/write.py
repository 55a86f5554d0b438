"""Our weights as the tensors that Transformers names, one at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..definition import ModelDef
from ..trees import Params, flat
from .pieces import Streamed
from .tensors import HubTensor, hub_tensors


def model_tensors(definition: ModelDef, weights: Params) -> Iterator[tuple[str, np.ndarray]]:
    """Of weights that are in memory."""
    arrays = flat(weights)
    for tensor in hub_tensors(definition, arrays):
        rows = (shape[0] for shape in tensor.part_shapes)
        parts = [
            np.asarray(arrays[path])[tensor.place][:n] for path, n in zip(tensor.paths, rows, strict=True)
        ]
        yield tensor.name, tensor.join(parts)


def assembled(tensor: HubTensor, weights: Streamed, dtype: Any) -> np.ndarray:
    """Only the result is ever whole."""
    whole = np.empty(tensor.shape, dtype)
    for path, part in zip(tensor.paths, tensor.split(whole), strict=True):
        for inner in np.ndindex(part.shape[:-2]):
            for index, piece in weights.pieces(path, (*tensor.place, *inner)):
                target = part[*inner, *index]
                target[...] = piece[: len(target)]  # Without the rows that pad the vocabulary.
    return whole


def values(tensor: HubTensor, weights: Streamed) -> Iterator[np.ndarray]:
    for path, shape in zip(tensor.paths, tensor.part_shapes, strict=True):
        for inner in np.ndindex(shape[:-2]):
            for index, piece in weights.pieces(path, (*tensor.place, *inner)):
                yield piece[: len(range(shape[len(inner)])[index[0]])]
