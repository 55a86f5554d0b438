"""What the hosts tell each other beside their work: enough to name one that is slow, silent or stuck."""

import statistics
import time
from collections import Counter
from typing import NamedTuple

from ...journal import Journal
from ...journal.goodput import GoodputTracker
from ...runtime import hosts
from ...runtime.console import say

_SILENT_SECONDS = 5
_SLOW_SHARE = 0.2


class Position(NamedTuple):
    host: str
    step: int
    activity: str
    stalled: float
    """Seconds so far in which this host kept its devices waiting: for data, or for a turn on its processors."""
    clock: float


class Peers:
    def __init__(self, journal: Journal, goodput: GoodputTracker, window: float) -> None:
        self._journal, self._goodput, self._window = journal, goodput, window
        self._compared: dict[int, Position] = {}
        self._heard: dict[int, tuple[Position, float]] = {}
        self._silent: set[int] = set()

    def exchange(self, mine: Position) -> str | None:
        """Returns the reason, if a host has sounded the alarm."""
        hosts.post("position", mine)
        if hosts.is_leader():
            positions = _read("position")
            self._notice_silence(positions)
            if not self._compared or mine.clock - self._compared[0].clock >= self._window:
                slow, self._compared = slow_hosts(self._compared, positions), positions
                report_slow(slow, "host", self._journal, self._goodput)
        return next(iter(hosts.posts("alarm").values()), None)

    def at_alarm(self, mine: Position, reason: str, grace: float) -> Position:
        """The host that the others wait for, which the leader names once all that can have answered."""
        hosts.post("alarm", reason, shared=True)
        hosts.post("stuck", mine)
        time.sleep(grace)
        if hosts.is_leader():
            silent = {number: last._replace(activity="silent") for number, last in _read("position").items()}
            hosts.post("culprit", culprit([each for _, each in sorted((silent | _read("stuck")).items())]))
        for _ in range(2 * _SILENT_SECONDS):  # The leader may have heard the alarm later.
            if named := _read("culprit"):
                return named[0]
            time.sleep(0.5)
        return mine._replace(host="process 0", activity="silent")

    def _notice_silence(self, positions: dict[int, Position]) -> None:
        """JAX is about to end the job for it, and will name only a number."""
        now = time.monotonic()
        for number, position in positions.items():
            if number not in self._heard or self._heard[number][0] != position:
                self._heard[number] = position, now
                self._silent.discard(number)
            elif now - self._heard[number][1] > _SILENT_SECONDS and number not in self._silent:
                self._silent.add(number)
                self._journal.event("silent_host", host=position.host)


def slow_hosts(before: dict[int, Position], after: dict[int, Position]) -> dict[str, str]:
    """All hosts have the same step time, so the slow one is known by how long it makes its own devices wait."""
    shares = {
        now.host: (now.stalled - then.stalled) / (now.clock - then.clock)
        for number, now in after.items()
        if (then := before.get(number)) and now.clock > then.clock
    }
    usual = statistics.median_low(shares.values()) if shares else 0
    return {
        host: f"{host} is slow: it keeps the others waiting for {share - usual:.0%} of the time."
        for host, share in shares.items()
        if share - usual > _SLOW_SHARE
    }


def report_slow(complaints: dict[str, str], part: str, journal: Journal, goodput: GoodputTracker) -> None:
    """Replaces what was known of that part of the hosts, and tells only what is new."""
    for host in complaints.keys() - goodput.slow.get(part, set()):
        journal.event("slow_host", host=host, cause=complaints[host])
        say(complaints[host])
    goodput.slow = goodput.slow | {part: set(complaints)}


def culprit(positions: list[Position]) -> Position:
    """The others wait for a host that doesn't answer, is busy with something else, or is behind."""
    alike = Counter(position.activity for position in positions)
    return min(
        positions,
        key=lambda p: (p.activity != "silent", p.activity != "data", p.step, alike[p.activity]),
    )


def _read(topic: str) -> dict[int, Position]:
    return {number: Position(*fields) for number, fields in hosts.posts(topic).items()}
