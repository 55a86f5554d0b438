"""A run's model on the host, a chunk of its checkpoint at a time."""

import itertools
import math
from typing import Any

import jax
import numpy as np

from ..common.paths import Path
from ..journal import Damaged
from ..journal.folder import FROZEN
from ..models.definition import ModelDef
from ..models.hub.pieces import Factors, Pieces, Place, row_blocks
from ..models.layers.narrow import widened
from ..models.lora import adapter_of
from ..models.trees import TreePath, flat
from .arrays import open_array, reading
from .checksums import chunk_checksum
from .frozen_info import frozen_record
from .info import CheckpointInfo

_widened = jax.jit(widened, static_argnums=1)


class StoredArray:
    """Raises `Damaged` on reading the last of its chunks, if their checksums do not add up."""

    def __init__(self, path: Path, names: TreePath, like: Any, checksums: dict[str, int]) -> None:
        self._path, self._name = path, "/".join(map(str, names))
        self._store, self.shape, self._dtype = open_array(path, names, like), like.shape, like.dtype
        self._chunk = self._store.chunk_layout.read_chunk.shape
        self._expected, self._sums, self._kept = checksums.get(self._name), {}, {}

    def pieces(self, place: Place) -> Pieces:
        depth = len(place)
        starts = [range(0, n, side) for n, side in zip(self.shape, self._chunk, strict=True)]
        first = tuple(n - n % side for n, side in zip(place, self._chunk, strict=False))
        within = tuple(n - start for n, start in zip(place, first, strict=True))
        for top, *others in itertools.product(*starts[depth:]):
            origin = (*first, top, *others)
            chunk = self._kept.pop(origin) if origin in self._kept else self._read(origin)
            if any(n + 1 < side for n, side in zip(within, chunk.shape, strict=False)):
                self._kept[origin] = chunk  # The next layer or expert is in it too.
            part = chunk[within]
            columns = [slice(start, start + n) for start, n in zip(others, part.shape[1:], strict=True)]
            for (rows,) in row_blocks(part.shape):
                yield (slice(top + rows.start, top + rows.stop), *columns), part[rows]

    def __getitem__(self, place: Place) -> np.ndarray:
        whole = np.empty(self.shape[len(place) :], self._dtype)
        for index, piece in self.pieces(place):
            whole[index] = piece
        return whole

    def _read(self, origin: tuple[int, ...]) -> np.ndarray:
        sides = zip(origin, self._chunk, self.shape, strict=True)
        with reading(self._path):
            chunk = self._store[tuple(slice(at, min(at + side, n)) for at, side, n in sides)].read().result()
        if origin not in self._sums:
            self._sums[origin] = chunk_checksum(chunk, origin, self.shape)
        chunks = math.prod(math.ceil(n / side) for n, side in zip(self.shape, self._chunk, strict=True))
        if len(self._sums) == chunks and sum(self._sums.values()) % 2**32 != self._expected:
            raise Damaged(self._path, f"{self._name} fails its checksum")
        return chunk


class StreamedRun:
    """A weight has been checked once all its places have been read."""

    def __init__(self, info: CheckpointInfo) -> None:
        self.info, self.definition = info, ModelDef(info.config.model)
        self._held = flat(self.definition.held_shapes)
        self._trained = flat(self.definition.trained(self.definition.held_shapes))
        self._arrays: dict[TreePath, StoredArray] = {}

    def pieces(self, path: TreePath, place: Place) -> Pieces:
        """With its adapter merged in."""
        factors = self.factors(path, place)
        for index, piece in self.base_pieces(path, place):
            yield index, piece.astype(np.float32) + factors.change(path, index) if factors else piece

    def base_pieces(self, path: TreePath, place: Place) -> Pieces:
        return self._array(path).pieces(place) if path in self._held else self._dequantised(path, place)

    def factors(self, path: TreePath, place: Place) -> Factors | None:
        lora, adapter = self.info.config.model.lora, adapter_of(path)
        if not lora or (*adapter, "up") not in self._held:
            return None
        down, up = (self._array((*adapter, half))[place] for half in ("down", "up"))
        return Factors(down, up, lora.alpha / lora.rank)

    def _dequantised(self, path: TreePath, place: Place) -> Pieces:
        held = {name: self._array((*path, name))[place] for name in ("codes", "scales")}
        shape = self.definition.unpadded_shape(path)[-2:]
        for index in row_blocks(shape):
            yield index, np.asarray(_widened({name: each[index] for name, each in held.items()}, shape[-1]))

    def _array(self, path: TreePath) -> StoredArray:
        if path not in self._arrays:
            info, like = self.info, self._held[path]
            self._arrays[path] = (
                StoredArray(info.path, (info.weights, *path), like, info.checksums)
                if path in self._trained
                else StoredArray(
                    info.folder.checkpoint_path(FROZEN), path, like, frozen_record(info.folder)["checksums"]
                )
            )
        return self._arrays[path]
