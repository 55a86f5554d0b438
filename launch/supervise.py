"""Runs a job's processes on this machine, and starts them again when they fail."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ..common.errors import Exit
from ..journal import RunFolder
from ..journal.endings import how_it_ended
from .job import Job, worker_environment
from .processes import (
    POLL_SECONDS,
    Worker,
    free_port,
    is_cause,
    once_stopped,
    process_group,
    stop_requests,
    wait_until,
)
from .restarts import Restart, Tally, saved_step

_BAD_INPUT_SECONDS = 5.0
_TAIL_BYTES = 16 * 1024


class _Ending(NamedTuple):
    """The process that decided an attempt's outcome."""

    process: int
    status: int
    output: str = ""

    def __str__(self) -> str:
        return f"process {self.process} {how_it_ended(self.status)}"


def supervise(
    job: Job, command: Sequence[str], logs: Path, on_restart: Callable[[Restart], None] | None = None
) -> Exit:
    """Waits for the job, and returns its exit status. Call it from the main thread.

    The first process's output shows as it comes, and another's if it is the first to fail. SIGTERM,
    SIGINT or SIGHUP tells the workers to save and stop, and a second SIGTERM or SIGINT kills them. No worker
    is alive while `on_restart` runs, so it may write to the run's journal.
    """
    folder = RunFolder(job.run_dir)
    tally, existed = Tally(step=saved_step(folder)), os.path.exists(folder.path)
    with stop_requests() as stops:
        for attempt in itertools.count(1):
            ending = _attempt(job, command, logs, stops, lambda: tally.members(job.processes, job.restart))
            _show(ending.output)
            if ending.status in (Exit.FINISHED, Exit.BAD_INPUT):
                return Exit(ending.status)
            if stops and ending.status == Exit.START_AGAIN:
                break
            if existed and not os.path.exists(folder.path):  # A restart would begin a new run there.
                _say(f"{ending}, and {folder.path} is gone. If it has moved, launch its config.yaml.")
                return Exit.FAILED
            delay = tally.delay_after(ending.process, ending.status, job.restart, folder)
            if stops or delay is None:
                _say(f"{ending}. " + ("Stopped without saving." if stops else job.restart.giving_up))
                return Exit.FAILED
            _say(f"{ending}. Starting again in {delay:g} s.")
            if on_restart:
                on_restart(Restart(attempt, ending.process, ending.status, delay))
            wait_until(lambda: bool(stops), delay)
            if stops:
                break
    return Exit.START_AGAIN


def _attempt(
    job: Job, command: Sequence[str], folder: Path, stops: list[int], usable: Callable[[], list[int]]
) -> _Ending:
    coordinator, members = f"127.0.0.1:{free_port()}", usable()
    first = members[0]
    if len(members) < job.processes:
        _say(f"Going on with {len(members)} of {job.processes} processes.")
    with contextlib.ExitStack() as stack:
        logs = {host: stack.enter_context(log_path(folder, host).open("a+b")) for host in members}
        starts = {host: log.tell() for host, log in logs.items()}
        stack.enter_context(_echo(log_path(folder, first), starts[first]))
        start = stack.enter_context(process_group())
        workers = {}
        for host, log in logs.items():
            environment = {**job.secrets, **job.environment, **worker_environment(host, members, coordinator)}
            workers[host] = start(command, environment, log, keep_stdout=host == first)
        process, status = _watch(workers, stops, may_grow=lambda: len(usable()) > len(members))
        if status == Exit.BAD_INPUT:
            # All usually refuse the same input, and the user should read the reason once.
            wait_until(lambda: workers[first].poll() is not None, _BAD_INPUT_SECONDS)
            process = first if workers[first].poll() == Exit.BAD_INPUT else process
        if status in (Exit.FINISHED, Exit.START_AGAIN) or process == first:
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
                _show(log.read())

    thread = threading.Thread(target=copy)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _watch(workers: dict[int, Worker], stops: list[int], may_grow: Callable[[], bool]) -> tuple[int, int]:
    """The first process to fail and its status, or the highest status once all have ended in good order."""
    told = 0
    while True:
        ended = {host: status for host, worker in workers.items() if (status := worker.status()) is not None}
        if failed := [item for item in ended.items() if item[1] not in (Exit.FINISHED, Exit.START_AGAIN)]:
            process, status = min(failed, key=lambda item: (not is_cause(item[1]), item[1] > 0))
            return process, once_stopped(status) if told or stops else status
        if len(ended) == len(workers):
            return max(ended.items(), key=lambda item: item[1])
        if max(len(stops), may_grow()) > told:
            told += 1
            for worker in workers.values():
                worker.send_signal(signal.SIGTERM if told == 1 else signal.SIGKILL)
        time.sleep(2 * POLL_SECONDS)


def _tail(log: IO[bytes], start: int) -> list[str]:
    start = max(os.fstat(log.fileno()).st_size - _TAIL_BYTES, start)
    return os.pread(log.fileno(), _TAIL_BYTES, start).decode(errors="replace").splitlines()


def _say(message: str) -> None:
    _show(f"meshrun: {message}\n")


def _show(text: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have hung up, while the workers still save.
        print(text, end="", file=sys.stderr, flush=True)
