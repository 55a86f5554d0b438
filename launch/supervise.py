"""Runs a job's processes on this machine, and starts them again when they fail."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ..configs.errors import Exit
from .job import Job, Restart
from .processes import POLL_SECONDS, free_port, process_group, stop_requests, wait_until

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


def supervise(
    job: Job, command: Sequence[str], logs: Path, on_restart: Callable[[Restart], None] | None = None
) -> Exit:
    """Waits for the job, and returns its exit status. Call it from the main thread.

    Process 0's output shows as it comes, and another's if it is the first to fail. SIGTERM
    or SIGINT tells the workers to save and stop, and a second one kills them. No worker is alive while
    `on_restart` runs, so it may write to the run's journal.
    """
    failures = 0
    with stop_requests() as stops:
        for attempt in itertools.count(1):
            ending = _attempt(job, command, logs, stops)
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
            wait_until(lambda: bool(stops), delay)
            if stops:
                break
    return Exit.START_AGAIN


def _attempt(job: Job, command: Sequence[str], folder: Path, stops: list[int]) -> _Ending:
    coordinator = f"127.0.0.1:{free_port()}"
    with contextlib.ExitStack() as stack:
        logs = [
            stack.enter_context(log_path(folder, process).open("a+b")) for process in range(job.processes)
        ]
        starts = [log.tell() for log in logs]
        stack.enter_context(_echo(log_path(folder, 0), starts[0]))
        start = stack.enter_context(process_group())
        workers = []
        for process, log in enumerate(logs):
            environment = {**job.secrets, **job.worker_environment(process, coordinator)}
            workers.append(start(command, environment, log, keep_stdout=process == 0))
        process, status = _watch(workers, stops)
        if status == Exit.BAD_INPUT:
            # All usually refuse the same input, and the user should read the reason once.
            wait_until(lambda: workers[0].poll() is not None, _BAD_INPUT_SECONDS)
            process = 0 if workers[0].poll() == Exit.BAD_INPUT else process
        if status in (Exit.FINISHED, Exit.START_AGAIN) or process == 0:
            return _Ending(process, status)
        lines = _tail(logs[process], starts[process])
        return _Ending(process, status, "".join(f"[process {process}] {line}\n" for line in lines))


def log_path(folder: Path, process: int) -> Path:
    return folder / f"{process}.log"


@contextlib.contextmanager
def _echo(path: Path, start: int) -> Iterator[None]:
    """Copies to stderr what is added to a file while the block runs."""
    done = threading.Event()

    def copy() -> None:
        with path.open(errors="replace") as log:
            log.seek(start)
            last = False
            while not last:
                last = done.wait(POLL_SECONDS)
                print(log.read(), end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=copy)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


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
        time.sleep(POLL_SECONDS)


def _tail(log: IO[bytes], start: int) -> list[str]:
    start = max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, start)
    return os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace").splitlines()


def _say(message: str) -> None:
    print(f"meshrun: {message}", file=sys.stderr, flush=True)
