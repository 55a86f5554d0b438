"""Runs a job's processes on this machine, and starts them again when they fail."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from ..configs.errors import Exit, InputError
from .job import Job, Restart

_POLL_SECONDS = 0.01
_BAD_INPUT_SECONDS = 5.0
_TAIL_BYTES = 16 * 1024


class _Ending(NamedTuple):
    """The process that decided an attempt's outcome."""

    process: int
    status: int
    output: str = ""

    def __str__(self) -> str:
        if self.status < 0:
            return f"process {self.process} died of signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"process {self.process} exited with status {self.status}"


def run_local(job: Job, on_restart: Callable[[Restart], None] | None = None) -> Exit:
    """Waits for the job, and returns its exit status. Call it from the main thread.

    Process 0 writes to our stdout and stderr; another's output is shown if it is the first to fail. SIGTERM
    or SIGINT tells the workers to save and stop, and a second one kills them. No worker is alive while
    `on_restart` runs, so it may write to the run's journal.
    """
    failures = 0
    with _stop_requests() as stops:
        for attempt in itertools.count(1):
            ending = _attempt(job, stops)
            print(ending.output, end="", file=sys.stderr, flush=True)
            if ending.status in (Exit.FINISHED, Exit.BAD_INPUT):
                return Exit(ending.status)
            # A worker that SIGTERM kills is still starting up, and has nothing to save.
            if stops and ending.status in (Exit.START_AGAIN, -signal.SIGTERM):
                break
            failures += ending.status != Exit.START_AGAIN
            if stops or failures > job.restart.max_restarts:
                _say(
                    f"{ending}. "
                    + ("Stopped without saving." if stops else f"Attempt {attempt} was the last.")
                )
                return Exit.FAILED
            delay = job.restart.delay(0 if ending.status == Exit.START_AGAIN else failures)
            _say(f"{ending}. Starting again in {delay:g} s.")
            if on_restart:
                on_restart(Restart(attempt, ending.process, ending.status, delay))
            _wait_until(lambda: bool(stops), delay)
            if stops:
                break
    return Exit.START_AGAIN


def _attempt(job: Job, stops: list[int]) -> _Ending:
    coordinator = f"127.0.0.1:{_free_port()}"
    with contextlib.ExitStack() as stack:
        logs = [None, *(stack.enter_context(tempfile.TemporaryFile()) for _ in range(1, job.processes))]
        start = stack.enter_context(_process_group())
        workers = [
            start(job, job.worker_environment(process, coordinator, job.processes), log)
            for process, log in enumerate(logs)
        ]
        process, status = _watch(workers, stops)
        if status == Exit.BAD_INPUT:
            # All usually refuse the same input, and the user should read the reason once.
            _wait_until(lambda: workers[0].poll() is not None, _BAD_INPUT_SECONDS)
            process = 0 if workers[0].poll() == Exit.BAD_INPUT else process
        if status in (Exit.FINISHED, Exit.START_AGAIN) or (log := logs[process]) is None:
            return _Ending(process, status)
        return _Ending(process, status, "".join(f"[process {process}] {line}\n" for line in _tail(log)))


def _watch(workers: list[subprocess.Popen[bytes]], stops: list[int]) -> tuple[int, int]:
    """The first process to fail and its status, or the highest status once all have ended in good order."""
    told = 0
    while True:
        statuses = [worker.poll() for worker in workers]
        ended = {process: status for process, status in enumerate(statuses) if status is not None}
        if failed := [item for item in ended.items() if item[1] not in (Exit.FINISHED, Exit.START_AGAIN)]:
            # Of failures seen together, a refusal or a kill is the cause, and the rest are its echoes.
            return min(failed, key=lambda item: (item[1] != Exit.BAD_INPUT, item[1] > 0))
        if len(ended) == len(workers):
            return max(ended.items(), key=lambda item: item[1])
        if len(stops) > told:
            told += 1
            for worker in workers:
                worker.send_signal(signal.SIGTERM if told == 1 else signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


@contextlib.contextmanager
def _process_group() -> Iterator[Callable[[Job, dict[str, str], IO[bytes] | None], subprocess.Popen[bytes]]]:
    """Starts workers that die, with their children, when the block ends or this process does.

    The group's leader waits for its stdin to close, which even `kill -9` of the launcher brings about. It
    sends SIGKILL, because on SIGTERM a worker would try to save together with peers that are dead.
    """
    script = "trap '' HUP INT TERM; read _; kill -s KILL 0"
    leader = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, process_group=0)
    workers: list[subprocess.Popen[bytes]] = []

    def start(job: Job, environment: dict[str, str], log: IO[bytes] | None) -> subprocess.Popen[bytes]:
        try:
            worker = subprocess.Popen(
                job.command,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=leader.pid,
            )
        except (FileNotFoundError, PermissionError) as error:
            raise InputError(f"Cannot run {job.command[0]}: {error.strerror}. Check the command.") from error
        workers.append(worker)
        return worker

    try:
        yield start
    finally:
        leader.communicate()
        for worker in workers:
            worker.kill()  # It may have left the group.
            worker.wait()


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """A list that grows with each SIGINT and SIGTERM."""
    stops: list[int] = []
    previous = {
        number: signal.signal(number, lambda received, _: stops.append(received))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stops
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait_until(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _tail(log: IO[bytes]) -> list[str]:
    size = os.fstat(log.fileno()).st_size
    return (
        os.pread(log.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0)).decode(errors="replace").splitlines()
    )


def _say(message: str) -> None:
    print(f"meshrun: {message}", file=sys.stderr, flush=True)
