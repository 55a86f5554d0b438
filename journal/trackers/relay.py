"""A thread between the training loop and one tracker, so that the loop never waits for it or sees it fail.

The journal is the record. Whatever a tracker has missed, to a kill, a failure or a full queue, is read from there.
"""

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ..faults import without_secrets
from ..folder import RunFolder
from ..lines import Row

type Point = tuple[int, dict[str, float]]

QUEUE_ROWS = 10_000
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
        """Lets go at once, also while another thread is in one of the other methods."""


class Relay:
    def __init__(
        self, name: str, make: Callable[[], Tracker], folder: RunFolder, complain: Callable[[str], None]
    ) -> None:
        self._name, self._make, self._folder, self._complain = name, make, folder, complain
        self._tracker: Tracker | None = None
        self._rows: deque[Row] = deque(maxlen=QUEUE_ROWS)
        self._step = 0
        self._back_to: int | None = None  # Set while the tracker must be brought in line with the journal.
        self._ending = self._failed = self._told = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def rewind(self, step: int) -> None:
        with self._changed:
            self._step = step
            self._rows.clear()
            self._catch_up_from(step)
            self._changed.notify()

    def metrics(self, row: Row) -> None:
        with self._changed:
            if len(self._rows) == self._rows.maxlen:
                self._catch_up_from(self._step)
            self._rows.append(dict(row))
            self._step = row["step"]
            self._changed.notify()

    def end(self, failed: bool) -> None:
        with self._changed:
            self._ending, self._failed = True, failed
            self._changed.notify()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)
        if self._thread.is_alive():
            self._tell("it did not answer in time. The run's next start sends what is missing.")
            self._drop()

    def _run(self) -> None:
        pause = RETRY_SECONDS
        while True:
            try:
                return self._serve()
            except Exception as error:
                self._tell(f"{str(error).strip().rstrip('.') or repr(error)}. Training is not affected.")
            finally:
                self._drop()
            with self._changed:
                if self._changed.wait_for(lambda: self._ending, pause):
                    return
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._rows or self._back_to is not None or self._ending)
                rows, step, back_to, self._back_to = list(self._rows), self._step, self._back_to, None
                self._rows.clear()
            if not rows and back_to is None:
                return self._tracker.finish(self._failed) if self._tracker else None
            try:
                self._send(rows, step, back_to)
            except Exception:
                with self._changed:
                    self._catch_up_from(step if back_to is None else back_to)
                raise

    def _send(self, rows: list[Row], step: int, back_to: int | None) -> None:
        tracker = self._tracker = self._tracker or self._make()
        if back_to is not None:
            has = tracker.rewind(back_to)
            # On gs:// the journal's newest rows may not be readable yet.
            known = {row["step"]: row for row in (*self._folder.metrics(), *rows)}
            rows = [known[n] for n in sorted(known) if has < n <= step]
        for batch in itertools.batched(rows, _BATCH_ROWS):
            tracker.write([_point(row) for row in batch])

    def _catch_up_from(self, step: int) -> None:
        self._back_to = step if self._back_to is None else min(self._back_to, step)

    def _drop(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker:
            with contextlib.suppress(Exception):
                tracker.drop()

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
