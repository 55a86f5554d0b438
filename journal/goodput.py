"""Where a run's wall time has gone, and what it has cost, over all its restarts: `goodput.json`."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

from ..common.paths import is_remote
from ..common.storage import fresh, write_json
from .folder import RunFolder

FORMAT = 1
Activity = Literal["steps", "startup", "compile", "save", "data", "eval", "checks", "redone", "downtime"]


class GoodputTracker:
    """At every moment the process is busy with one activity, so the parts add up to the whole."""

    def __init__(self, began: float, usd_per_hour: float | None = None) -> None:
        self.activity: Activity = "startup"
        self.changes = 0
        self.restarts = 0
        self.slow: dict[str, set[str]] = {}  # Names of hosts, by the part of them that is slow.
        self.energy_kwh = 0.0
        self._usd_per_hour, self._earlier_usd = usd_per_hour, 0.0
        self._seconds = dict.fromkeys(get_args(Activity), 0.0)
        self._began, self._since = began, time.monotonic() - (time.time() - began)
        self._lock = threading.Lock()

    def carry_on(self, folder: RunFolder) -> None:
        """Adds the run's earlier attempts. A run that had finished was not down meanwhile."""
        if not (earlier := read_goodput(folder)):
            return
        for activity, seconds in earlier["seconds"].items():
            self._seconds[activity] += seconds
        self.restarts = earlier["restarts"]
        self._earlier_usd, self.energy_kwh = earlier.get("cost_usd") or 0.0, earlier.get("energy_kwh") or 0.0
        if not earlier["finished"]:
            self._seconds["downtime"] += max(self._began - earlier["time"], 0)
            # Only a launcher sees the attempts that fail before they get here.
            self.restarts = max(self.restarts + 1, sum(e["event"] == "restart" for e in folder.events()))

    @contextlib.contextmanager
    def during(self, activity: Activity, counts: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Unless `counts()` at the end, the time goes to what was going on around it."""
        outer = self.activity
        self._switch(activity)
        try:
            yield
        finally:
            self.activity = activity if counts() else outer
            self._switch(outer)

    def rewind(self, useful_seconds: float) -> None:
        """Goes back to a state whose steps had taken so long."""
        lost = self.seconds()["steps"] - useful_seconds
        with self._lock:
            self._seconds["steps"] -= lost
            # A save can be newer than the last `goodput.json`, whose age then passed for downtime.
            self._seconds["redone" if lost > 0 else "downtime"] += lost

    def seconds(self) -> dict[str, float]:
        with self._lock:
            return self._seconds | {
                self.activity: self._seconds[self.activity] + time.monotonic() - self._since
            }

    def cost_usd(self) -> float | None:
        """The rent while a process of the run was alive, each attempt at its own price."""
        if self._usd_per_hour is None:
            return self._earlier_usd or None
        return self._earlier_usd + self._usd_per_hour * (time.time() - self._began) / 3600

    def store(self, folder: RunFolder, finished: bool = False) -> None:
        seconds = {activity: round(max(value, 0), 3) for activity, value in self.seconds().items()}
        stored = {
            "format": FORMAT,
            "time": time.time(),
            "finished": finished,
            "goodput": round(seconds["steps"] / (sum(seconds.values()) or 1), 4),
            "restarts": self.restarts,
            "seconds": seconds,
            "cost_usd": self.cost_usd(),
            "energy_kwh": self.energy_kwh or None,
            "slow_hosts": sorted(set().union(*self.slow.values())),
        }
        with contextlib.suppress(Exception):  # Failing storage is a save's to report.
            folder.require_ours()
            if is_remote(folder.path) or folder.holds_run():  # A save may have brought a deleted one back.
                write_json(folder.goodput_path, stored)

    def _switch(self, activity: Activity) -> None:
        with self._lock:
            now = time.monotonic()
            self._seconds[self.activity] += now - self._since
            self.activity, self._since = activity, now
            self.changes += 1


def read_goodput(folder: RunFolder) -> dict[str, Any] | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(fresh(folder.goodput_path).read_bytes())
    return None
