"""Format 2: packs of bare ids, a record of which span of which file lies where in each, and an index.

A pack has the same bytes whoever writes it, and counts once its record exists. So builders need no locks, and one that
is killed leaves nothing to clean up.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import InputError
from ..tokens import Ids
from .extents import Extents, Run
from .hashing import Hashed
from .store import Store

FORMAT = 2
INDEX = "index.json"
SHARD_TOKENS = 1 << 21  # One file or object.


class Entry(NamedTuple):
    """The tokens of one span."""

    file: str
    """A digest of its path, size and time."""
    start: int
    stop: int
    pack: str
    offset: int
    length: int
    hash: int
    largest: int
    counts: dict[str, int]


class PackWriter:
    def __init__(self, store: Store, name: str, dtype: np.dtype) -> None:
        self._store, self.name, self.length = store, name, 0
        self._buffer = np.empty(SHARD_TOKENS, dtype)

    def append(self, batches: Iterable[Ids]) -> Hashed:
        hashed = Hashed()
        for ids in batches:
            hashed = hashed.then(Hashed.of(ids))
            while taken := min(len(ids), SHARD_TOKENS - (filled := self.length % SHARD_TOKENS)):
                self._buffer[filled : filled + taken] = ids[:taken]
                ids, self.length = ids[taken:], self.length + taken
                if not self.length % SHARD_TOKENS:
                    self._write(self.length // SHARD_TOKENS - 1, SHARD_TOKENS)
        return hashed

    def close(self, entries: list[Entry]) -> None:
        shard, filled = divmod(self.length, SHARD_TOKENS)
        if filled:
            self._write(shard, filled)
        self._store.put(f"packs/{self.name}.json", entries)

    def _write(self, shard: int, length: int) -> None:
        self._store.write(f"tokens/{self.name}/{shard}", self._buffer[:length].tobytes())


def stored_entries(store: Store) -> Iterator[Entry]:
    records = store.get(*(key for key in store.keys("packs/") if key.endswith(".json")))
    return (Entry(*entry) for record in records for entry in record or ())


def index_of(entries: Iterable[Entry], dtype: np.dtype) -> dict[str, Any]:
    extents: list[list[Any]] = []
    hashed, largest, counts = Hashed(), 0, Counter[str]()
    for entry in entries:
        hashed, largest = hashed.then(Hashed(entry.length, entry.hash)), max(largest, entry.largest)
        counts.update(entry.counts)
        if extents and (last := extents[-1])[0] == entry.pack and last[1] + last[2] == entry.offset:
            last[2] += entry.length
        elif entry.length:
            extents.append([entry.pack, entry.offset, entry.length])
    about = {"format": FORMAT, "dtype": dtype.name, "digest": hashed.digest, "largest": largest}
    return about | {"counts": counts, "extents": extents}


class CachedTokens(Extents):
    def __init__(self, store: Store, index: dict[str, Any], rebuildable: bool) -> None:
        super().__init__(length for *_, length in index["extents"])
        self.store, self.index, self._rebuildable = store, index, rebuildable
        self.digest, self.largest, self.counts = index["digest"], index["largest"], Counter(index["counts"])
        self._dtype = np.dtype(index["dtype"]).newbyteorder("<")

    def _locate(self, extent: int, offset: int) -> Run:
        pack, start, _ = self.index["extents"][extent]
        shard, offset = divmod(start + offset, SHARD_TOKENS)
        return Run(
            self.store,
            f"tokens/{pack}/{shard}",
            offset * self._dtype.itemsize,
            self._dtype,
            SHARD_TOKENS - offset,
        )

    def _mend(self, extent: int) -> str:
        """The pack stops counting, so that the next start stores it again."""
        if not self._rebuildable:
            return super()._mend(extent)
        try:
            self.store.delete(f"packs/{self.index['extents'][extent][0]}.json", INDEX)
        except InputError:
            return "Delete it to have it rebuilt."
        return "The same command rebuilds what is missing."
