"""A thread between the training loop and one tracker, so that the loop never waits for it or sees it fail.

The journal is the record. Whatever a tracker has missed, to a kill or a failure, is read from there.
"""

import contextlib
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ..faults import without_secrets
from ..folder import RunFolder
from ..lines import Row, parse_row, raw_lines

type Point = tuple[int, dict[str, float]]

RETRY_SECONDS = 30.0
_LONGEST_RETRY_SECONDS = 1800.0
_BATCH_ROWS = 500


class Tracker(Protocol):
    def rewind(self, step: int) -> int:
        """Later steps no longer count. Returns the newest step that the tracker has, up to that one."""
        ...

    def write(self, points: list[Point]) -> None: ...

    def finish(self, failed: bool) -> None: ...

    def drop(self) -> None:
        """Lets go at once, also while another thread is in another method. A `rewind` begins anew."""


class Relay:
    def __init__(
        self, name: str, tracker: Tracker, folder: RunFolder, complain: Callable[[str], None]
    ) -> None:
        self._name, self._tracker, self._folder, self._complain = name, tracker, folder, complain
        # A row, a step to go back to, or None for the end.
        self.inbox: queue.SimpleQueue[Row | int | None] = queue.SimpleQueue()
        self._failed = self._told = self._given_up = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def end(self, failed: bool) -> None:
        self._failed = failed
        self.inbox.put(None)

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._given_up = True
            self._tell("it did not answer in time. The run's next start sends what is missing.")
            self._tracker.drop()

    def _run(self) -> None:
        rows: list[Row] = []
        step, ending, retry_at, pause = 0, False, 0.0, RETRY_SECONDS
        # Any of them means that the tracker must be brought in line with the journal.
        rewinds: list[int] = []
        while not ending and not self._given_up:
            match self.inbox.get():
                case None:
                    ending = True
                case dict(row):
                    step = row["step"]
                    rows.append(row)
                case step:
                    rows.clear()
                    rewinds.append(step)
            if not ending and (not self.inbox.empty() or time.monotonic() < retry_at):
                continue
            try:
                self._send(self._missing(min(rewinds), step, rows) if rewinds else rows)
                if ending:
                    self._tracker.finish(self._failed)
                rewinds.clear()
            except Exception as error:
                self._tell(f"{str(error).strip().rstrip('.') or repr(error)}. Training is not affected.")
                self._tracker.drop()
                rewinds.append(step)
                retry_at, pause = time.monotonic() + pause, min(2 * pause, _LONGEST_RETRY_SECONDS)
            rows.clear()
        self._tracker.drop()

    def _missing(self, back_to: int, step: int, rows: list[Row]) -> list[Row]:
        has = self._tracker.rewind(back_to)
        # In a bucket the journal's newest rows may not be readable yet.
        stored = filter(None, map(parse_row, raw_lines(self._folder.metrics_path)))
        missing = {row["step"]: row for row in itertools.chain(stored, rows) if has < row["step"] <= step}
        return [missing[n] for n in sorted(missing)]

    def _send(self, rows: list[Row]) -> None:
        for batch in itertools.batched(rows, _BATCH_ROWS):
            self._tracker.write([_point(row) for row in batch])

    def _tell(self, trouble: str) -> None:
        told, self._told = self._told, True
        if not told:
            with contextlib.suppress(Exception):
                self._complain(" ".join(without_secrets(f"{self._name} lacks metrics: {trouble}").split()))


def _point(row: Row) -> Point:
    return row["step"], dict(pair for name in row if name != "step" for pair in _scalars(name, row[name]))


def _scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """The journal keeps no NaN, and a curve should be the same whether it came from there or not."""
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _scalars(f"{name}/{index}", item)
    elif isinstance(value, int | float) and math.isfinite(value):
        yield name, value
