"""Weights on the host, a piece of a matrix at a time, and what adapters add to them."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from ..trees import TreePath

PIECE_ELEMENTS = 1 << 22

# In a weight's stack of layers, then of experts.
type Place = tuple[int, ...]
type Index = tuple[slice, ...]
type Pieces = Iterator[tuple[Index, np.ndarray]]


class Streamed(Protocol):
    def pieces(self, path: TreePath, place: Place) -> Pieces:
        """They tile the matrix or vector at `place`, and any rows that pad the vocabulary."""
        ...


class Factors(NamedTuple):
    """One matrix's adapter."""

    down: Float[np.ndarray, "rank inputs"]
    up: Float[np.ndarray, "outputs rank"]
    scale: float

    def change(self, path: TreePath, index: Index = ()) -> np.ndarray:
        left, right = (self.up, self.down) if outputs_first(path) else (self.down.T, self.up.T)
        rows, columns = (*index, slice(None), slice(None))[:2]
        # In float64, or hosts with other CPUs would round their replicas differently.
        return (self.scale * left[rows].astype(float) @ right[:, columns].astype(float)).astype(np.float32)


def outputs_first(path: TreePath) -> bool:
    """Experts' matrices lie the other way."""
    return path[-1] == "weight"


def row_blocks(shape: tuple[int, ...]) -> list[Index]:
    rows = max(PIECE_ELEMENTS // math.prod(shape[1:]), 1)
    return [(slice(first, min(first + rows, shape[0])),) for first in range(0, shape[0], rows)]
