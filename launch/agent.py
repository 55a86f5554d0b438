"""Where there is no scheduler, one agent on each host starts that host's worker and starts it again.

Agents share nothing but a `Board`. Process 0's decides for all, and each watches the next one's heartbeat, so
the requests that an agent makes don't grow with the number of hosts.
"""

import contextlib
import dataclasses
import itertools
import os
import signal
import socket
import subprocess
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..configs.errors import Exit
from ..journal import Journal, RunFolder
from ..journal.faults import without_secrets
from .agent_board import Beat, Board, Orders, Outcome, Report
from .job import Restart, RestartPolicy
from .processes import free_port, process_group, stop_requests, wait_until

JOIN_SECONDS = 900.0
SILENCE_SECONDS = 60.0
_BEATS_PER_SILENCE = 6
_SAVE_SECONDS = 900.0
_TAIL_LINES, _TAIL_BYTES = 20, 4000

# A duty does a little at each `next`, and never sleeps, so that one loop can attend to all of an agent's.
type Duty[T] = Generator[None, None, T]


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    processes: int
    restart: RestartPolicy
    address: str
    """At which the others reach this host. Only process 0's is used."""
    port: int | None = None
    """The coordinator's; None takes a free one for each attempt."""
    hosts: Sequence[str] = ()
    """What the user calls each process's host, where the launcher knows."""
    join_seconds: float = JOIN_SECONDS
    silence_seconds: float = SILENCE_SECONDS
    on_end: str | None = None
    """Bash that one agent runs once the job has ended, with the exit status in MESHRUN_STATUS."""


class Agent:
    def __init__(self, plan: Plan, board: Board, process: int, log: Path) -> None:
        self.plan, self.board, self.process, self.log = plan, board, process, log
        self._orders: Orders | None = None
        self._worker: subprocess.Popen[bytes] | None = None
        self._last_out = process == 0

    def run(self) -> int:
        """Returns the job's exit status once it has ended. Call it from the main thread."""
        duties = [self._beat(), *[self._lead()] * (self.process == 0), self._work()]
        with stop_requests() as signals, contextlib.closing(duties[-1]):
            while not (outcome := self.board.outcome()):
                if signals:
                    signals.clear()
                    self.board.request_stop(f"The agent on {self._name(self.process)} was told to end.")
                self._orders = self.board.orders()
                for duty in duties:
                    next(duty, None)
                # Waking at once when the worker exits dates its report well enough to tell cause from echo.
                wait_until(self._worker_exited, self.board.poll_seconds)
        if self._last_out and self.plan.on_end:
            environment = os.environ | {"MESHRUN_STATUS": str(outcome.status)}
            subprocess.run(["bash", "-c", self.plan.on_end], env=environment, check=False)
        return outcome.status

    def _beat(self) -> Duty[None]:
        """Shows that this agent lives, and ends the job if the one that it watches does not."""
        plan, seen, missed = self.plan, None, 0
        interval = plan.silence_seconds / _BEATS_PER_SILENCE
        while True:
            # The margin is for the clock of whoever asks for the job's progress.
            expires = time.time() + 3 * plan.silence_seconds
            self.board.post_beat(self.process, Beat(socket.gethostname(), expires))
            watched = (self.process + 1) % plan.processes if self._orders else 0
            beat = self.board.beat(watched)
            # Counted, not timed: an agent that was itself held up must not blame its neighbour.
            seen, missed = beat, missed + 1 if beat == seen else 0
            if missed * interval >= (plan.silence_seconds if beat else plan.join_seconds):
                self._last_out |= watched == 0
                silent = f"The agent on {self._name(watched)} has been silent for {plan.silence_seconds:g} s."
                self.board.end(Outcome(Exit.FAILED, silent) if beat else self._absent([watched]))
            yield from _pause(interval)

    def _work(self) -> Duty[None]:
        for attempt in itertools.count(1):
            while not self._orders or self._orders.attempt < attempt:
                yield
            variables = {
                "MESHRUN_COORDINATOR": self._orders.coordinator,
                "MESHRUN_PROCESSES": str(self.plan.processes),
                "MESHRUN_PROCESS": str(self.process),
            }
            with self.log.open("ab") as log, process_group() as start:
                offset, told = log.tell(), False
                self._worker = worker = start(self.plan.command, variables, log)
                while (status := worker.poll()) is None and self._orders.action != "kill":
                    if self._orders.action == "save" and not told:
                        worker.terminate()
                        told = True
                    yield
                report = Report(self.process, status, round(time.time(), 3))
            self._worker = None
            self.board.post_report(attempt, report, _tail(self.log, offset) if report.failed else "")

    def _worker_exited(self) -> bool:
        return self._worker is not None and self._worker.poll() is not None

    def _lead(self) -> Duty[None]:
        self.board.end((yield from self._roll_call()) or (yield from self._attempts()))

    def _roll_call(self) -> Duty[Outcome | None]:
        for _ in _pause(self.plan.join_seconds):
            if not self._missing() or self.board.stop_reason():
                return None
            yield
        return self._absent(missing) if (missing := self._missing()) else None

    def _attempts(self) -> Duty[Outcome]:
        plan, attempt, failures = self.plan, 0, 0
        while not (reason := self.board.stop_reason()):
            attempt += 1
            if plan.port and not _is_free(plan.port):
                return Outcome(
                    Exit.BAD_INPUT, f"Port {plan.port} on {self._name(0)} is in use. Choose another."
                )
            address = f"[{plan.address}]" if ":" in plan.address else plan.address
            cause = yield from self._attempt(Orders(attempt, f"{address}:{plan.port or free_port()}", "run"))
            if cause.status == Exit.FINISHED:
                return Outcome(Exit.FINISHED)
            stopping = self.board.stop_reason()
            # A worker that SIGTERM kills is still starting up, and has nothing to save.
            if stopping and cause.status in (Exit.START_AGAIN, -signal.SIGTERM):
                continue
            failures += cause.failed
            account = self._describe(attempt, cause)
            if cause.status == Exit.BAD_INPUT:
                return Outcome(Exit.BAD_INPUT, account)
            if stopping or cause.status is None or failures > plan.restart.max_restarts:
                return Outcome(Exit.FAILED, account)
            restart = Restart(
                attempt, cause.process, cause.status, plan.restart.delay(failures * cause.failed)
            )
            self._record(restart, account)
            for _ in _pause(restart.delay):
                if self.board.stop_reason():
                    break
                yield
        return Outcome(Exit.START_AGAIN, reason)

    def _attempt(self, orders: Orders) -> Duty[Report]:
        """Returns once no worker is alive, with the report that decides what comes next."""
        self.board.post_orders(orders)
        save_by = float("inf")
        yield
        while len(reports := self.board.reports(orders.attempt)) < self.plan.processes:
            action = orders.action
            if any(report.failed for report in reports) or time.monotonic() > save_by:
                action = "kill"  # On SIGTERM a worker would try to save together with peers that are dead.
            elif action == "run" and self.board.stop_reason():
                action, save_by = "save", time.monotonic() + _SAVE_SECONDS
            if action != orders.action:
                self.board.post_orders(orders := orders._replace(action=action))
            yield
        if failed := [report for report in reports if report.failed]:
            # A refusal or a kill from outside is a cause. Any other failure may be an echo of an earlier one.
            return min(
                failed, key=lambda r: (r.status != Exit.BAD_INPUT, r.status != -signal.SIGKILL, r.time)
            )
        return max(reports, key=lambda report: (report.status is None, report.status or 0))

    def _record(self, restart: Restart, account: str) -> None:
        with self.log.open("a") as log:
            print(f"meshrun: {account}\nmeshrun: Starting again in {restart.delay:g} s.", file=log)
        with Journal(RunFolder(self.board.run_dir)) as journal:
            journal.event("restart", **dataclasses.asdict(restart), host=self._name(restart.process))

    def _describe(self, attempt: int, report: Report) -> str:
        if report.status is None:
            how = f"had not saved after {_SAVE_SECONDS:g} s, and was killed"
        elif report.status < 0:
            how = f"died of signal {-report.status} ({signal.strsignal(-report.status)})"
        else:
            how = f"exited with status {report.status}"
        tail = "".join(f"\n  | {line}" for line in self.board.tail(attempt, report).splitlines())
        return f"In attempt {attempt}, process {report.process} on {self._name(report.process)} {how}.{tail}"

    def _missing(self) -> list[int]:
        return sorted(set(range(self.plan.processes)) - self.board.present())

    def _absent(self, processes: Sequence[int]) -> Outcome:
        names = ", ".join(map(self._name, processes[:8])) + (" and others" if processes[8:] else "")
        return Outcome(
            Exit.FAILED,
            f"No agent appeared on {names} within {self.plan.join_seconds:g} s. Read the log there, "
            f"and check that {self.board.run_dir} is the same folder on every host.",
        )

    def _name(self, process: int) -> str:
        if self.plan.hosts:
            return self.plan.hosts[process]
        return beat.host if (beat := self.board.beat(process)) else f"the host of process {process}"


def _pause(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield


def _is_free(port: int) -> bool:
    try:
        with socket.create_server(("", port)):
            return True
    except OSError:
        return False


def _tail(log: Path, offset: int) -> str:
    """The last lines after an offset, without secrets: they go into the run folder."""
    with log.open("rb") as file:
        # Far more than is kept, or the cut could leave half a secret that nothing matches.
        file.seek(max(offset, log.stat().st_size - 64 * _TAIL_BYTES))
        text = without_secrets(file.read().decode(errors="replace"))
    return "\n".join(text[-_TAIL_BYTES:].splitlines()[-_TAIL_LINES:])
