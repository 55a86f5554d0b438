"""Writes a run's metrics and events."""

import json
import math
import os
import time
from typing import Any, Self

from ..configs.paths import is_remote
from ..configs.storage import make_folder
from .folder import RunFolder
from .lines import AppendedFile, Row, SegmentedFile, mend


class Journal:
    """Open in one process at a time, for any of its threads.

    Opening drops the metrics of steps after `start_step`, which the run is about to do again. None keeps
    them all, for a caller that only adds events.
    """

    def __init__(self, folder: RunFolder, start_step: int | None = None) -> None:
        make_folder(folder.path)
        mend(folder.metrics_path, keep=lambda row: start_step is None or row.get("step", 0) <= start_step)
        mend(folder.events_path, keep=lambda _: True)
        file_type = SegmentedFile if is_remote(folder.path) else AppendedFile
        self._metrics, self._events = file_type(folder.metrics_path), file_type(folder.events_path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def metrics(self, row: Row) -> None:
        self._metrics.append(_encode(row))

    def event(self, name: str, /, **details: Any) -> None:
        self._events.append(_encode({"time": round(time.time(), 3), "event": name, **details}))

    def flush(self) -> None:
        """Returns once every line so far is stored."""
        self._metrics.flush()
        self._events.flush()

    def close(self) -> None:
        try:
            self._metrics.close()
        finally:
            self._events.close()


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
