"""Where there is no scheduler, one agent on each host starts that host's worker and starts it again.

Agents share nothing but a `Board`. One leads, and each watches the next one's heartbeat, so the requests that an
agent makes don't grow with the number of hosts.
"""

import contextlib
import os
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ...common.errors import Exit
from ...journal.faults import without_secrets
from ..job import worker_environment
from ..processes import Worker, free_port, once_stopped, process_group, stop_requests, wait_until
from .board import HOST_LOST, Beat, Board, Orders, Outcome, WorkerReport
from .lead import Assignment, Duty, Lead, pause

_BEATS_PER_SILENCE = 6
_TAIL_LINES, _TAIL_BYTES = 20, 4000


class Agent:
    def __init__(self, plan: Assignment, board: Board, process: int, log: Path) -> None:
        self.plan, self.board, self.process, self.log = plan, board, process, log
        self._lead = Lead(plan, board, process, log)
        self._orders: Orders | None = None
        self._gone: set[int] = set()
        self._worker: Worker | None = None
        self._signals: list[int] = []
        self._leaving = self._last_out = False

    def run(self) -> int:
        """Returns the job's exit status once it has ended. Call it from the main thread."""
        duties, announced = [self._watch(), self._lead_when_due(), self._work()], False
        with stop_requests() as self._signals, self._beating(), contextlib.closing(duties[-1]):
            while not (outcome := self.board.outcome()):
                if self._signals and self.plan.restart.smaller:
                    self._leaving = True
                elif self._signals and not announced:
                    self.board.request_stop(f"{HOST_LOST}{self._lead.name(self.process)} was told to end.")
                    announced = True
                if self._leaving and not self._worker:
                    self.board.mark_gone(self.process)
                    return Exit.START_AGAIN
                self._orders = self.board.orders()
                for duty in duties:
                    next(duty, None)
                # Waking at once when the worker exits dates its report well enough to tell cause from echo.
                wait_until(self._worker_exited, self.board.poll_seconds)
        if (self._last_out or self._leader == self.process) and self.plan.on_end:
            time.sleep(self.plan.on_end_delay)
            if not self.board.hosts_are_kept():
                environment = os.environ | {"MESHRUN_STATUS": str(outcome.status)}
                subprocess.run(["bash", "-c", self.plan.on_end], env=environment, check=False)
        return outcome.status

    @property
    def _leader(self) -> int:
        leader = self._orders.leader if self._orders else 0
        heirs = (process for process in range(self.plan.processes) if process not in self._gone)
        return next(heirs, leader) if leader in self._gone else leader

    def _lead_when_due(self) -> Duty[None]:
        while True:
            leading = self._lead.run(self._orders)
            while self._leader == self.process:
                yield next(leading, None)
            yield

    @contextlib.contextmanager
    def _beating(self) -> Iterator[None]:
        """Shows that this agent lives. From a thread, because any duty may wait long for the storage."""
        done = threading.Event()

        def go_on() -> None:
            while not done.wait(self.plan.silence_seconds / _BEATS_PER_SILENCE):
                with contextlib.suppress(Exception):  # If the storage stays away, the duties end the agent.
                    self._beat()

        self._beat()
        threading.Thread(target=go_on, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _beat(self) -> None:
        # The margin is for the clock of whoever asks for the job's progress.
        expires = time.time() + 3 * self.plan.silence_seconds
        self.board.post_beat(
            self.process, Beat(socket.gethostname(), expires, self.plan.address, free_port())
        )

    def _watch(self) -> Duty[None]:
        """Speaks up if the next agent has fallen silent."""
        plan, seen, missed = self.plan, None, 0
        interval = plan.silence_seconds / _BEATS_PER_SILENCE
        while True:
            self._gone = self.board.gone() if plan.restart.smaller else set()
            if self.process in self._gone:
                self.board.mark_back(self.process)
                self._gone.remove(self.process)
            watched = next(each for each in self._ring() if each not in self._gone) if self._orders else 0
            beat = self.board.beat(watched)
            # Counted, not timed: an agent that was itself held up must not blame its neighbour.
            seen, missed = beat, missed + 1 if beat == seen else 0
            if missed * interval >= (plan.silence_seconds if beat else plan.join_seconds):
                self._report_silence(watched, appeared=bool(beat))
            yield from pause(interval)

    def _ring(self) -> Iterator[int]:
        return ((self.process + ahead) % self.plan.processes for ahead in range(1, self.plan.processes + 1))

    def _report_silence(self, process: int, appeared: bool) -> None:
        if appeared and self.plan.restart.smaller:
            self.board.mark_gone(process)
            return
        self._last_out |= process == self._leader
        silent = f"{HOST_LOST}{self._lead.name(process)} has been silent for {self.plan.silence_seconds:g} s."
        self.board.end(Outcome(Exit.FAILED, silent) if appeared else self._lead.absent([process]))

    def _work(self) -> Duty[None]:
        done = 0
        while True:
            orders = self._orders
            if not orders or orders.attempt == done or self.process not in orders.members:
                yield
                continue
            done, status = orders.attempt, None
            with self.log.open("ab") as log, process_group() as start:
                offset = log.tell()
                if orders.action != "kill":
                    self._worker = start(self.plan.command, self._environment(orders), log)
                    status = yield from self._attend(self._worker, done)
                report = WorkerReport(self.process, status, round(time.time(), 3))
            self._worker = None
            if self._leaving:  # Before the report, or the next attempt would count on this host.
                self.board.mark_gone(self.process)
            self.board.post_report(done, report, _tail(self.log, offset) if report.failed else "")

    def _attend(self, worker: Worker, attempt: int) -> Duty[int | None]:
        told = False
        while (status := worker.status()) is None:
            if not self._orders or self._orders.attempt != attempt or self._orders.action == "kill":
                return None
            if (self._orders.action == "save" or self._leaving) and not told:
                worker.terminate()
                told = True
            yield
        # A host that shuts down signals the worker itself.
        return once_stopped(status) if told or self._signals else status

    def _environment(self, orders: Orders) -> dict[str, str]:
        variables = worker_environment(self.process, orders.members, orders.coordinator)
        if self.plan.slices and len(orders.members) < self.plan.processes:
            group = self.plan.restart.group  # Left alone, libtpu would wait for the slices that are gone.
            variables |= {
                "MEGASCALE_NUM_SLICES": str(len(orders.members) // group),
                "MEGASCALE_SLICE_ID": str(orders.members.index(self.process) // group),
                "MEGASCALE_COORDINATOR_ADDRESS": orders.coordinator.rpartition(":")[0],
            }
        return variables

    def _worker_exited(self) -> bool:
        return self._worker is not None and self._worker.poll() is not None


def _tail(log: Path, offset: int) -> str:
    """The last lines after an offset, without secrets: they go into the run folder."""
    with log.open("rb") as file:
        # Far more than is kept, or the cut could leave half a secret that nothing matches.
        file.seek(max(offset, log.stat().st_size - 64 * _TAIL_BYTES))
        text = without_secrets(file.read().decode(errors="replace"))
    return "\n".join(text[-_TAIL_BYTES:].splitlines()[-_TAIL_LINES:])
