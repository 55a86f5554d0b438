"""Writes a run's metrics and events."""

import json
import math
import os
import time
from collections.abc import Callable
from typing import Any, Self

from ..common.paths import Path, is_remote
from ..common.storage import make_folder
from .folder import RunFolder
from .lines import AppendedFile, Row, SegmentedFile, mend


class Journal:
    """Open in one process at a time, for any of its threads."""

    def __init__(self, folder: RunFolder) -> None:
        make_folder(folder.path)
        self._folder = folder
        self._metrics, self._events = _open(folder.metrics_path), _open(folder.events_path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def metrics(self, row: Row) -> None:
        self._folder.require_ours()
        self._metrics.append(_encode(row))

    def event(self, name: str, /, **details: Any) -> None:
        if not self._folder.taken_over:
            self._events.append(_encode({"time": round(time.time(), 3), "event": name, **details}))

    def rewind(self, step: int) -> None:
        """Drops the metrics of later steps, which the run is about to do again."""
        self._folder.require_ours()
        self._metrics.close()
        self._metrics = _open(self._folder.metrics_path, keep=lambda row: row.get("step", 0) <= step)

    def flush(self) -> None:
        """Returns once every line so far is stored."""
        self._metrics.flush()
        self._events.flush()

    def close(self) -> None:
        if self._folder.taken_over:
            self._metrics.abandon()
            self._events.abandon()
            return
        try:
            self._metrics.close()
        finally:
            self._events.close()


class NoJournal(Journal):
    """What every process but the leader writes to."""

    def __init__(self) -> None:
        pass

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    metrics = event = rewind = flush = close = _nothing


def _open(path: Path, keep: Callable[[Row], bool] = lambda _: True) -> AppendedFile | SegmentedFile:
    mend(path, keep)
    return SegmentedFile(path) if is_remote(path) else AppendedFile(path)


def _encode(row: Row) -> bytes:
    return json.dumps(_plain(row), allow_nan=False).encode() + b"\n"


def _plain(value: Any) -> Any:
    """Strict JSON's types: `jq` and browsers refuse NaN."""
    match value:
        case float():
            return value if math.isfinite(value) else None
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case os.PathLike():
            return os.fspath(value)
    return _plain(value.tolist()) if hasattr(value, "tolist") else value
