"""Writes a run's metrics, events and sample completions."""

import contextlib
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
from .rollouts import FORMAT


class Journal:
    """Open in one process at a time, for any of its threads."""

    def __init__(self, folder: RunFolder, rollouts: bool = False) -> None:
        make_folder(folder.path)
        self._folder = folder
        self._metrics, self._events = _open(folder.metrics_path), _open(folder.events_path)
        self._rollouts = _open(folder.rollouts_path) if rollouts else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def metrics(self, row: Row) -> None:
        self._folder.require_ours()
        self._metrics.append(_encode(row))

    def rollouts(self, step: int, samples: list[Row]) -> None:
        self._folder.require_ours()
        if self._rollouts:
            self._rollouts.append(_encode({"format": FORMAT, "step": step, "samples": samples}))

    def event(self, name: str, /, **details: Any) -> None:
        if not self._folder.taken_over:
            self._events.append(_encode({"time": round(time.time(), 3), "event": name, **details}))

    def rewind(self, step: int) -> None:
        """Drops the metrics and completions of later steps, which the run is about to do again."""

        def stands(row: Row) -> bool:
            return row.get("step", 0) <= step

        self._folder.require_ours()
        self._metrics.close()
        self._metrics = _open(self._folder.metrics_path, stands)
        if self._rollouts:
            self._rollouts.close()
            self._rollouts = _open(self._folder.rollouts_path, stands)

    def flush(self) -> None:
        """Returns once every line so far is stored."""
        for file in self._files:
            file.flush()

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for file in reversed(self._files):
                closing.callback(file.abandon if self._folder.taken_over else file.close)

    @property
    def _files(self) -> list[AppendedFile | SegmentedFile]:
        return [*filter(None, (self._metrics, self._rollouts, self._events))]


class NoJournal(Journal):
    """What every process but the leader writes to."""

    def __init__(self) -> None:
        pass

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    metrics = rollouts = event = rewind = flush = close = _nothing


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
