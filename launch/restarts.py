"""When a job starts again, and on which of its hosts."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ..common.errors import Exit, InputError
from ..journal import RunFolder
from ..journal.lines import last_rows
from ..journal.sweep import read_sweep


@dataclass(frozen=True)
class RestartPolicy:
    """Exit status 75 is no failure, and 2 is never retried."""

    max_restarts: int = 3
    """After failures with no new checkpoint between them."""
    first_delay: float = 0.5
    longest_delay: float = 60.0
    smaller: tuple[int, ...] = ()
    """The numbers of processes that the job may shrink to."""
    group: int = 1
    """So many neighbours work only together, as the hosts of a TPU slice do."""

    def __post_init__(self) -> None:
        if self.max_restarts < 0:
            raise InputError(f"--max-restarts is {self.max_restarts}. Use 0 or more; 0 never restarts.")

    @property
    def giving_up(self) -> str:
        return f"Giving up after {self.max_restarts} restarts without a new checkpoint (--max-restarts)."

    def delay(self, failures: int) -> float:
        """Seconds to wait, doubling with each failure after the first."""
        return min(self.first_delay * 2 ** min(max(failures - 1, 0), 32), self.longest_delay)


class Restart(NamedTuple):
    """Why a job is about to start again."""

    attempt: int
    """The attempt that has ended, counted from 1."""
    process: int
    """The first to fail, or to ask for a restart, by its number in the whole job."""
    status: int | None
    """Its exit status; minus the signal's number if it was killed; None if its host is gone."""
    delay: float


@dataclass
class Tally:
    """What a supervisor remembers from attempt to attempt. As JSON it can pass to another."""

    failures: int = 0
    step: int = 0
    """The furthest that has been saved."""
    blamed: int | None = None
    rests: list[tuple[int, float]] = field(default_factory=list)
    """Each time that a host was left out for failing again and again, and until when."""
    unfit: list[int] = field(default_factory=list)
    """Sizes that turned out not to suit the mesh, once the devices of a host were known."""

    def delay_after(
        self, process: int, status: int | None, policy: RestartPolicy, folder: RunFolder
    ) -> float | None:
        """Counts an attempt's end. None if it was the last."""
        if (step := saved_step(folder)) > self.step:
            self.failures, self.step, self.blamed = 0, step, None
        self.unfit = _unfit(folder, policy.smaller)
        if status == Exit.START_AGAIN:
            return policy.delay(0)
        self.failures += 1
        if policy.smaller and process == self.blamed:
            earlier = sum(host == process for host, _ in self.rests)
            self.rests.append((process, time.time() + policy.longest_delay * 4**earlier))
        self.blamed = process
        return policy.delay(self.failures) if self.failures <= policy.max_restarts else None

    def members(self, hosts: int, policy: RestartPolicy, gone: Collection[int] = ()) -> list[int]:
        """The hosts of the next attempt. None at all if too few are left."""
        resting = {host for host, until in self.rests if until > time.time()}
        for absent in ({*gone, *resting}, gone):
            broken = {host // policy.group for host in absent}
            usable = [host for host in range(hosts) if host // policy.group not in broken]
            if sizes := [n for n in (hosts, *policy.smaller) if n <= len(usable) and n not in self.unfit]:
                return usable[: max(sizes)]
        return []


def saved_step(folder: RunFolder) -> int:
    """For a sweep, a sum that grows with every save, and with every run that is given up."""
    if sweep := read_sweep(folder.path):
        return sum(run.settled + saved_step(RunFolder(folder.path / run.name)) for run in sweep.runs)
    local = [event["step"] for event in last_rows(folder.events_path) if event["event"] == "local_save"]
    return max([0, *local, *folder.checkpoint_steps()])


def _unfit(folder: RunFolder, sizes: tuple[int, ...]) -> list[int]:
    if not sizes:
        return []
    if sweep := read_sweep(folder.path):
        return sorted(
            {size for run in sweep.runs for size in _unfit(RunFolder(folder.path / run.name), sizes)}
        )
    if not (starts := [event for event in folder.events() if event["event"] == "start"]):
        return []
    config, each = folder.config(), starts[-1]["devices"] // starts[-1]["processes"]
    return [size for size in sizes if not config.works_on(size, size * each)]
