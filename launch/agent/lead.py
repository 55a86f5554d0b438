"""What the leading agent decides for all. All that it knows is in its orders, so another can take over."""

import dataclasses
import socket
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import Exit
from ...journal import Journal, RunFolder
from ...journal.endings import how_it_ended
from ..processes import free_port, is_cause
from ..restarts import Restart, RestartPolicy, Tally, saved_step
from .board import HOST_LOST, Board, Orders, Outcome, WorkerReport

JOIN_SECONDS = 900.0
_SAVE_SECONDS = 900.0

# A duty does a little at each `next`, and never sleeps, so that one loop can attend to all of an agent's.
type Duty[T] = Generator[None, None, T]


@dataclass(frozen=True)
class Assignment:
    command: Sequence[str]
    processes: int
    restart: RestartPolicy
    address: str
    """At which the others reach this host."""
    port: int | None = None
    """The coordinator's; None takes a free one for each attempt."""
    hosts: Sequence[str] = ()
    """What the user calls each process's host, where the launcher knows."""
    slices: bool = False
    """Whether the policy's groups are TPU slices."""
    join_seconds: float = JOIN_SECONDS
    silence_seconds: float = 60.0
    on_end: str | None = None
    """Bash that one agent runs once the job has ended, with the exit status in MESHRUN_STATUS."""
    on_end_delay: float = 0.0
    """Seconds before that, in which `Board.keep_hosts` calls it off."""


class Lead:
    def __init__(self, plan: Assignment, board: Board, process: int, log: Path) -> None:
        self.plan, self.board, self.process, self.log = plan, board, process, log
        self._tally = Tally()

    def run(self, inherited: Orders | None) -> Duty[None]:
        refusal = None if inherited else (yield from self._roll_call())
        self.board.end(refusal or (yield from self._attempts(inherited)))

    def name(self, process: int) -> str:
        if self.plan.hosts:
            return self.plan.hosts[process]
        return beat.host if (beat := self.board.beat(process)) else f"the host of process {process}"

    def absent(self, processes: Sequence[int]) -> Outcome:
        return Outcome(
            Exit.FAILED,
            f"No agent appeared on {self._names(processes)} within {self.plan.join_seconds:g} s. Read the log "
            f"there, and check that {self.board.run_dir} is the same folder on every host.",
        )

    def _roll_call(self) -> Duty[Outcome | None]:
        for _ in pause(self.plan.join_seconds):
            if not self._missing() or self.board.stop_reason():
                return None
            yield
        return self.absent(missing) if (missing := self._missing()) else None

    def _attempts(self, orders: Orders | None) -> Duty[Outcome]:
        policy, folder = self.plan.restart, RunFolder(self.board.run_dir)
        self._tally = Tally(**orders.tally) if orders else Tally(step=saved_step(folder))
        attempt = orders.attempt if orders else 1
        while True:
            next_up = orders._replace(leader=self.process) if orders else (yield from self._muster(attempt))
            if isinstance(next_up, Outcome):
                return next_up
            cause, gone = yield from self._attempt(next_up)
            if cause.status == Exit.FINISHED:
                return Outcome(Exit.FINISHED)
            stopping, account = self.board.stop_reason(), self._describe(attempt, cause, gone)
            if stopping and cause.status == Exit.START_AGAIN:
                return Outcome(Exit.START_AGAIN, stopping)
            if cause.status == Exit.BAD_INPUT:
                return Outcome(Exit.BAD_INPUT, account)
            delay = self._tally.delay_after(cause.process, cause.status, policy, folder)
            if stopping or delay is None:
                return Outcome(Exit.FAILED, account)
            self._record(Restart(attempt, cause.process, cause.status, delay), account, folder)
            for _ in pause(delay):
                if self.board.stop_reason():
                    break
                yield
            orders, attempt = None, attempt + 1

    def _muster(self, attempt: int) -> Duty[Orders | Outcome]:
        plan = self.plan
        for _ in pause(plan.join_seconds):
            if self.board.stop_reason() or self._members():
                break
            yield
        if reason := self.board.stop_reason():
            return Outcome(Exit.START_AGAIN, reason)
        if not (members := self._members()):
            gone = self._names(sorted(self.board.gone()))
            return Outcome(Exit.FAILED, f"{HOST_LOST}{gone} is gone, and too few hosts are left.")
        if len(members) < plan.processes:
            self._say(f"Going on with {len(members)} of {plan.processes} hosts.")
        first = self.board.beat(members[0])
        assert first, "every agent has answered the roll call"
        here = members[0] == self.process
        if plan.port and here and not _is_free(plan.port):
            name = self.name(self.process)
            return Outcome(Exit.BAD_INPUT, f"Port {plan.port} on {name} is in use. Choose another.")
        address = f"[{first.address}]" if ":" in first.address else first.address
        coordinator = f"{address}:{plan.port or (free_port() if here else first.port)}"
        return Orders(attempt, coordinator, "run", members, self.process, dataclasses.asdict(self._tally))

    def _attempt(self, orders: Orders) -> Duty[tuple[WorkerReport, bool]]:
        """Returns once no worker is alive: the report that decides what comes next, and whether its host is gone."""
        self.board.post_orders(orders)
        save_by, lost = float("inf"), set()
        while True:
            yield
            gone, reports = self._gone(), self.board.reports(orders.attempt)
            # A host that is back at once has still lost its worker.
            lost |= gone.intersection(orders.members) - {report.process for report in reports}
            if lost.union(report.process for report in reports).issuperset(orders.members):
                break
            action = orders.action
            # One that was told to end while it was starting has left the others waiting.
            ended_early = any(report.status == Exit.START_AGAIN for report in reports)
            if lost or any(report.failed for report in reports) or time.monotonic() > save_by:
                action = "kill"  # On SIGTERM a worker would try to save together with peers that are dead.
            elif action == "run" and (ended_early or self._should_save(orders, gone)):
                action, save_by = "save", time.monotonic() + _SAVE_SECONDS
            if action != orders.action:
                self.board.post_orders(orders := orders._replace(action=action))
        if lost:
            return WorkerReport(min(lost), None, time.time()), True
        if failed := [report for report in reports if report.failed]:
            return min(
                failed, key=lambda r: (r.status != Exit.BAD_INPUT, not is_cause(r.status), r.time)
            ), False
        return max(reports, key=lambda report: (report.status is None, report.status or 0)), False

    def _should_save(self, orders: Orders, gone: set[int]) -> bool:
        usable = self._tally.members(self.plan.processes, self.plan.restart, gone)
        return len(usable) > len(orders.members) or bool(self.board.stop_reason())

    def _members(self) -> list[int]:
        return self._tally.members(self.plan.processes, self.plan.restart, self._gone())

    def _gone(self) -> set[int]:
        return self.board.gone() - {self.process} if self.plan.restart.smaller else set()

    def _missing(self) -> list[int]:
        return sorted(set(range(self.plan.processes)) - self.board.present())

    def _record(self, restart: Restart, account: str, folder: RunFolder) -> None:
        self._say(f"{account}\nmeshrun: Starting again in {restart.delay:g} s.")
        with Journal(folder) as journal:
            journal.event("restart", **restart._asdict(), host=self.name(restart.process))

    def _describe(self, attempt: int, report: WorkerReport, gone: bool) -> str:
        if gone:
            return f"{HOST_LOST}{self.name(report.process)} fell silent in attempt {attempt}."
        late = f"had not saved after {_SAVE_SECONDS:g} s, and was killed"
        how = late if report.status is None else how_it_ended(report.status)
        tail = "".join(f"\n  | {line}" for line in self.board.tail(attempt, report).splitlines())
        return f"In attempt {attempt}, process {report.process} on {self.name(report.process)} {how}.{tail}"

    def _names(self, processes: Sequence[int]) -> str:
        return ", ".join(map(self.name, processes[:8])) + (" and others" if processes[8:] else "")

    def _say(self, message: str) -> None:
        with self.log.open("a") as log:
            print(f"meshrun: {message}", file=log)


def pause(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield


def _is_free(port: int) -> bool:
    try:
        with socket.create_server(("", port)):
            return True
    except OSError:
        return False
