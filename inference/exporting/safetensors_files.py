"""Safetensors, written as each tensor is made."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.paths import Path
from ...common.storage import write_atomically, write_json
from ...configs.hub.weight_files import INDEX, SINGLE
from ...models.hub.quantized import FLOATS


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    make: Callable[[], np.ndarray]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_shards(folder: Path, entries: Sequence[Entry], most_bytes: int) -> None:
    shards, filled = [[]], 0
    for entry in entries:
        if filled and filled + entry.size > most_bytes:
            shards, filled = [*shards, []], 0
        shards[-1].append(entry)
        filled += entry.size
    files = {}
    for n, shard in enumerate(shards, 1):
        file = f"model-{n:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE
        write_file(folder / file, shard)
        files |= {entry.name: file for entry in shard}
    if shards[1:]:
        total = sum(entry.size for entry in entries)
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": files})


def write_file(file: Path, entries: Sequence[Entry]) -> None:
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)  # Each is then aligned.
    codes = {np.dtype(kind): code for code, kind in FLOATS.items()}
    offsets = itertools.pairwise(itertools.accumulate((entry.size for entry in entries), initial=0))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    for entry, span in zip(entries, offsets, strict=True):
        header[entry.name] = {"dtype": codes[entry.dtype], "shape": entry.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def chunks() -> Iterator[Any]:
        yield len(text).to_bytes(8, "little") + text
        for entry in entries:
            yield np.ascontiguousarray(entry.make(), entry.dtype).reshape(-1).view(np.uint8).data

    write_atomically(file, chunks())
