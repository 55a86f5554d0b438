"""A folder, local or in a bucket, whose objects are each written whole and may be read in part."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorstore as ts

from ...common.errors import InputError, RunError, reason_of
from ...common.paths import Path, is_remote
from ...common.storage import PASSING_ERRORS, kvstore_spec

_READS_AT_ONCE = 1024


class CacheLost(RunError):
    """Tokens that were stored cannot be read."""


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, self._local = folder, None if is_remote(folder) else os.fspath(folder)
        self.spec = kvstore_spec(folder)
        self._keys = ts.KvStore.open(self.spec).result()

    def get(self, *keys: str) -> list[Any]:
        """Each key's JSON, or None where there is none."""
        values = []
        with self.blamed("read"):
            for start in range(0, len(keys), _READS_AT_ONCE):
                reads = [self._keys.read(key) for key in keys[start : start + _READS_AT_ONCE]]
                results = (read.result() for read in reads)
                values += [json.loads(each.value) if each.state == "value" else None for each in results]
        return values

    def put(self, key: str, value: object) -> None:
        self.write(key, json.dumps(value).encode())

    def write(self, key: str, data: bytes) -> None:
        with self.blamed("write to"):
            self._keys.write(key, data).result()

    def keys(self, prefix: str) -> list[str]:
        with self.blamed("read"):
            return sorted(key.decode() for key in self._keys.list(_starting_with(prefix)).result())

    def delete(self, *prefixes: str) -> None:
        with self.blamed("write to"):
            for prefix in prefixes:
                self._keys.delete_range(_starting_with(prefix)).result()

    def request(self, key: str, start: int, size: int) -> Callable[[], bytes]:
        """Asks for a range of bytes, and gives a function that waits for them. They may be too few."""
        if self._local is None:
            read = self._keys.read(key, byte_range=slice(start, start + size))
            return lambda: read.result().value

        def from_disk() -> bytes:  # Which saves a trip through TensorStore's threads.
            with open(f"{self._local}/{key}", "rb", buffering=0) as file:
                file.seek(start)
                return file.read(size)

        return from_disk

    @contextlib.contextmanager
    def blamed(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise InputError(
                f"data.cache: cannot {action} {self.folder} ({_reason(error)}). "
                "Delete that folder if it is damaged, or set data.cache to a writable one with free space."
            ) from None

    def lost(self, error: Exception, mend: Callable[[], str]) -> CacheLost:
        """Unless the storage has only failed to answer, `mend` does what it can and tells the way out."""
        if re.match(PASSING_ERRORS, str(error)) or (
            isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        ):
            return CacheLost(
                f"Cannot read the tokens in {self.folder} ({_reason(error)}). Check the storage."
            )
        return CacheLost(f"{self.folder} is damaged or gone. {mend()}")


def _starting_with(prefix: str) -> Any:
    return ts.KvStore.KeyRange(prefix, f"{prefix}~")


def _reason(error: Exception) -> str:
    # TensorStore follows its reason with a page of source locations.
    return re.split(r" \[(?:source|tensorstore|os_error)", reason_of(error))[0].rsplit(": ", 1)[-1]
