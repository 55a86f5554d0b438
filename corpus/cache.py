"""One source's tokens in TensorStore. docs/data.md describes the format.

Every object is written whole, and with the same bytes whoever writes it. A piece counts once its record
exists. So builders need no locks, and one that is killed leaves nothing to clean up.
"""

import bisect
import contextlib
import itertools
import json
import os
import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorstore as ts

from ..common.errors import InputError, RunError, reason_of
from ..common.paths import Path, is_remote
from ..common.storage import kvstore_spec
from .tokens import Ids, digest_of

FORMAT = 1
CHUNK_TOKENS = 1 << 13  # The least that a remote read fetches.
SHARD_TOKENS = 1 << 21  # One file or object.
_ROW_TOKENS = 1 << 40  # More than any piece has. What is never written takes no space.

# The hash of a stream is the sum of id * BASE ** (position + 1), modulo 2 ** 64. Unlike SHA-256, it
# can be put together from its parts' hashes, and so doesn't depend on where the stream was divided.
_BASE, _MODULUS = 0xD1342543DE82EF95, 1 << 64
_PASSING = re.compile("UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXH")


class CacheLost(RunError):
    """Tokens that were stored cannot be read."""


class Store:
    """A folder of small JSON files, each written atomically."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec = kvstore_spec(folder)
        self._keys = ts.KvStore.open(self.spec).result()

    def get(self, *keys: str) -> list[Any]:
        """Each key's value, or None where there is none."""
        with self.blamed("read"):
            results = [read.result() for read in [self._keys.read(key) for key in keys]]
            return [json.loads(result.value) if result.state == "value" else None for result in results]

    def put(self, key: str, value: object) -> None:
        with self.blamed("write to"):
            self._keys.write(key, json.dumps(value)).result()

    def delete(self, *prefixes: str) -> None:
        with self.blamed("write to"):
            for prefix in prefixes:
                self._keys.delete_range(ts.KvStore.KeyRange(prefix, f"{prefix}~")).result()

    @contextlib.contextmanager
    def blamed(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise InputError(
                f"data.cache: cannot {action} {self.folder} ({_reason(error)}). "
                "Delete that folder if it is damaged, or set data.cache to a writable one with free space."
            ) from None


class CacheWriter:
    """Row `i` of the array takes the tokens of piece `i`."""

    def __init__(self, store: Store, pieces: int, dtype: type[np.unsignedinteger]) -> None:
        self._store, self._pieces = store, pieces
        self._dtype = np.dtype(dtype)

    def records(self) -> list[dict[str, Any] | None]:
        return self._store.get(*(f"pieces/{piece}.json" for piece in range(self._pieces)))

    def write(self, piece: int, batches: Iterable[Ids], counts: Counter[str]) -> None:
        """`counts` is read once the batches have run out."""
        with self._store.blamed("write to"):
            array = _open_array(self._store, create=True, metadata=self._metadata())
        length = total = 0
        for shard in self._shards(batches):
            # Whole chunks, or TensorStore would read each back to merge it with what a rival has written.
            padded = np.pad(shard, (0, -len(shard) % CHUNK_TOKENS)) if len(shard) < SHARD_TOKENS else shard
            with self._store.blamed("write to"):
                array[piece, length : length + len(padded)].write(padded).result()
            total = _extend_hash(total, length, _hash(shard))
            length += len(shard)
        self._store.put(f"pieces/{piece}.json", {"tokens": length, "hash": total, "counts": counts})

    def finish(self) -> None:
        """Writes the index, if every piece is there."""
        lengths, length, total, counts = [], 0, 0, Counter()
        for record in self.records():
            if record is None:
                return
            total = _extend_hash(total, length, record["hash"])
            length += record["tokens"]
            lengths.append(record["tokens"])
            counts.update(record.get("counts"))
        index = {"format": FORMAT, "dtype": self._dtype.name, "digest": digest_of(length, total)}
        self._store.put("index.json", index | {"tokens": lengths, "counts": counts})

    def _shards(self, batches: Iterable[Ids]) -> Iterator[np.ndarray]:
        """Regroups batches into shards, which share one buffer."""
        buffer, filled = np.empty(SHARD_TOKENS, self._dtype), 0
        for ids in batches:
            while taken := min(len(ids), SHARD_TOKENS - filled):
                buffer[filled : filled + taken] = ids[:taken]
                ids, filled = ids[taken:], (filled + taken) % SHARD_TOKENS
                if not filled:
                    yield buffer
        if filled:
            yield buffer[:filled]

    def _metadata(self) -> dict[str, Any]:
        plain = [{"name": "bytes", "configuration": {"endian": "little"}}]
        sharding = {"chunk_shape": [1, CHUNK_TOKENS], "codecs": plain}
        sharding |= {"index_codecs": plain, "index_location": "start"}
        return {
            "shape": [self._pieces, _ROW_TOKENS],
            "data_type": self._dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1, SHARD_TOKENS]}},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }


class CachedTokens:
    """The pieces end to end."""

    def __init__(self, store: Store, index: dict[str, Any]) -> None:
        self.digest: str = index["digest"]
        self.counts = Counter[str](index.get("counts"))
        self._store, self._folder = store, str(store.folder)
        self._dtype = np.dtype(index["dtype"]).newbyteorder("<")
        self._starts = [0, *itertools.accumulate(index["tokens"])]
        with store.blamed("read"):
            self._remote = _open_array(store) if is_remote(store.folder) and len(self) else None

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> Ids:
        start, stop, _ = slice(start, stop).indices(len(self))
        ids, position = np.empty(max(stop - start, 0), np.int32), start
        while position < stop:
            piece = bisect.bisect_right(self._starts, position) - 1
            offset, count = position - self._starts[piece], min(stop, self._starts[piece + 1]) - position
            try:
                if self._remote is None:
                    count = min(count, CHUNK_TOKENS - offset % CHUNK_TOKENS)
                    part = self._read_local(piece, offset, count)
                else:
                    part = self._remote[piece, offset : offset + count].read().result()
            except (OSError, ValueError, OverflowError, struct.error) as error:
                raise self._lost(piece, error) from None
            ids[position - start : position - start + count] = part
            position += count
        return ids

    def _read_local(self, piece: int, offset: int, count: int) -> np.ndarray:
        """Part of one chunk, by way of its shard's index. That saves a trip through TensorStore's threads."""
        shard, offset = divmod(offset, SHARD_TOKENS)
        chunk, offset = divmod(offset, CHUNK_TOKENS)
        width = self._dtype.itemsize
        with open(f"{self._folder}/tokens/c/{piece}/{shard}", "rb", buffering=0) as file:
            (chunk_start,) = struct.unpack("<Q", os.pread(file.fileno(), 8, 16 * chunk))
            data = os.pread(file.fileno(), count * width, chunk_start + offset * width)
        return np.frombuffer(data, self._dtype, count)

    def _lost(self, piece: int, error: Exception) -> CacheLost:
        """A piece that is gone or damaged stops counting, so that the next start stores it again."""
        passing = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        if passing or _PASSING.match(str(error)):
            return CacheLost(f"data.cache: cannot read {self._folder} ({_reason(error)}). Check the storage.")
        try:
            self._store.delete(f"pieces/{piece}.json", "index.json", f"tokens/c/{piece}/")
            way_out = "The same command rebuilds what is missing."
        except InputError:
            way_out = "Delete it to have it rebuilt."
        return CacheLost(f"data.cache: {self._folder} is damaged or gone. {way_out}")


def open_cached(store: Store) -> CachedTokens | None:
    """The stored tokens, or None while pieces are missing."""
    (index,) = store.get("index.json")
    return index and CachedTokens(store, index)


def _open_array(store: Store, create: bool = False, **options: Any) -> ts.TensorStore:
    spec = {"driver": "zarr3", "kvstore": store.spec, "path": "tokens", **options}
    # Id 0 is a token like any other: a chunk of zeros must be stored, and a lost one must not read as zeros.
    spec |= {"store_data_equal_to_fill_value": True, "fill_missing_data_reads": False}
    if not create:  # Keeps shards' indices, which halves the requests.
        spec |= {"recheck_cached_data": False, "context": {"cache_pool": {"total_bytes_limit": 32 << 20}}}
    return ts.open(spec, open=True, create=create).result()


def _reason(error: Exception) -> str:
    # TensorStore follows its reason with a page of source locations.
    return re.split(r" \[(?:source|tensorstore|os_error)", reason_of(error))[0].rsplit(": ", 1)[-1]


def _hash(ids: np.ndarray) -> int:
    powers, total = np.cumprod(np.full(CHUNK_TOKENS, _BASE, np.uint64)), 0
    for start in range(0, len(ids), CHUNK_TOKENS):
        chunk = ids[start : start + CHUNK_TOKENS]
        total = _extend_hash(total, start, int(powers[: len(chunk)] @ chunk))
    return total


def _extend_hash(total: int, length: int, following: int) -> int:
    return (total + pow(_BASE, length, _MODULUS) * following) % _MODULUS
