"""JSON Lines files that grow, also where nothing can be appended to.

In a bucket, lines bound for `metrics.jsonl` go to `metrics.segments/OFFSET`, where OFFSET is the place of the
segment's first byte in the whole file. Readers skip bytes that they already have, so a kill between merging
the segments and deleting them repeats no line.
"""

import contextlib
import io
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..common.paths import Path
from ..common.storage import children, fresh, size_of, write_atomically

type Row = dict[str, Any]

BENCHMARK = "benchmark/"  # The start of a metric's name, before `TASK/METRIC`.
NORMS = ("weight_norm/", "grad_norm/", "update_norm/")  # The same, before a part of the model.
LAYERS = "layers"  # The part that has a list, with a value for each layer.
NOT_FINITE = "not_finite"  # The event of a step whose update was skipped.

_TAIL_BYTES = 64 * 1024
SEGMENT_BYTES = 256 * 1024
WRITE_SECONDS = 1.0  # Cloud Storage allows one write a second to an object.


def read_rows(path: Path) -> list[Row]:
    return [row for line in raw_lines(path) if (row := parse_row(line)) is not None]


def last_rows(path: Path) -> list[Row]:
    """The newest rows, at a cost that doesn't grow with the file."""
    tail = b""
    with contextlib.suppress(FileNotFoundError):
        for file in ([path] if fresh(path).exists() else []) + _segments(path)[-2:]:
            with file.open("rb") as stream:
                stream.seek(max(size_of(file) - _TAIL_BYTES, 0))
                tail += stream.read()
    return [row for line in io.BytesIO(tail) if (row := parse_row(line)) is not None]


def mend(path: Path, keep: Callable[[Row], bool]) -> None:
    """Leaves one plain file of the whole rows that pass `keep`."""

    def wanted(line: bytes) -> bool:
        return (row := parse_row(line)) is not None and keep(row)

    _merge(path)  # Dropping lines moves the offsets, so the segments must be gone first.
    if not all(map(wanted, raw_lines(path))):
        write_atomically(path, filter(wanted, raw_lines(path)))


class AppendedFile:
    """A local file. Each line reaches the operating system at once, and the disk on `flush`.

    Lines that a full disk refuses wait in memory, and only `flush` complains.
    """

    def __init__(self, path: Path) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._pending = bytearray()
        self._writing = threading.Lock()

    def append(self, line: bytes) -> None:
        with contextlib.suppress(OSError):
            self._write(line)

    def flush(self) -> None:
        self._write(b"")
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.flush()

    def abandon(self) -> None:
        self._file.close()

    def _write(self, line: bytes) -> None:
        with self._writing:
            self._pending += line
            while self._pending:
                del self._pending[: self._file.write(self._pending)]


class SegmentedFile:
    """A file in a bucket. A thread rewrites the newest segment each second, until that segment is full."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = size_of(path) if fresh(path).exists() else 0
        self._segment = b""
        self._written_at = 0.0
        self._pending: list[bytes] = []
        self._storing = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_storing, name="journal", daemon=True)
        self._thread.start()

    def append(self, line: bytes) -> None:
        self._pending.append(line)

    def flush(self) -> None:
        with self._storing:
            if not (lines := self._pending[:]):
                return
            if len(self._segment) >= SEGMENT_BYTES or time.monotonic() - self._written_at < WRITE_SECONDS:
                self._offset, self._segment = self._offset + len(self._segment), b""
            segment = self._segment + b"".join(lines)
            write_atomically(_segment_folder(self._path) / f"{self._offset:012d}", [segment])
            self._segment, self._written_at = segment, time.monotonic()
            del self._pending[: len(lines)]

    def abandon(self) -> None:
        self._closed.set()
        self._thread.join()

    def close(self) -> None:
        self.abandon()
        self.flush()
        _merge(self._path)
        if not self._path.exists():
            write_atomically(self._path, [])

    def _keep_storing(self) -> None:
        while not self._closed.wait(WRITE_SECONDS):
            # The lines stay pending after a failure. If it lasts, the next explicit `flush` raises it.
            with contextlib.suppress(Exception):
                self.flush()


def _segment_folder(path: Path) -> Path:
    return path.parent / f"{path.stem}.segments"


def _segments(path: Path) -> list[Path]:
    return [child for child in children(_segment_folder(path)) if child.name.isdecimal()]


def raw_lines(path: Path) -> Iterator[bytes]:
    position = 0
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), fresh(path).open("rb") as file:
        # fsspec's own `readline` copies a block of megabytes for each line.
        for line in io.BufferedReader(file, buffer_size=2**20):  # pyright: ignore[reportArgumentType]
            position += len(line)
            yield line
    # A missing segment or a gap means that the writer has just merged; the lines so far are still right.
    with contextlib.suppress(FileNotFoundError):
        for segment in _segments(path):
            if (known := position - int(segment.name)) < 0:
                return
            news = segment.read_bytes()[known:]
            position += len(news)
            yield from io.BytesIO(news)


def _merge(path: Path) -> None:
    if _segments(path):
        write_atomically(path, raw_lines(path))
        _segment_folder(path).rmtree()


def parse_row(line: bytes) -> Row | None:
    """None for a line that a kill or a power cut has torn."""
    with contextlib.suppress(ValueError):
        if line.endswith(b"\n") and isinstance(row := json.loads(line), dict):
            return row
    return None


def seconds_left(row: Row, steps: int) -> float:
    """After a line of metrics. Where the batch size changes, steps are unlike, and the line has its own estimate."""
    return row.get("seconds_left", (steps - row["step"]) * row["step_seconds"]) if row["step"] < steps else 0
