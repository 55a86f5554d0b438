"""Child processes that never outlive their parent, and the waiting that goes with them."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import psutil

from ..common.errors import Exit, InputError, RunError
from ..journal.endings import FROZEN_SECONDS

POLL_SECONDS = 0.01


class Worker(subprocess.Popen[bytes]):
    _stopped_at: float | None = None

    def status(self) -> int | None:
        """As `poll`, but a process that stays stopped has ended, of SIGSTOP: its own watchdog is stopped too."""
        if self.poll() is not None:
            return self.returncode
        if psutil.Process(self.pid).status() != psutil.STATUS_STOPPED:
            self._stopped_at = None
            return None
        self._stopped_at = self._stopped_at or time.monotonic()
        if time.monotonic() - self._stopped_at < FROZEN_SECONDS:
            return None
        for number in (signal.SIGUSR2, signal.SIGCONT):  # It dumps its stacks.
            self.send_signal(number)
        time.sleep(0.2)
        self.kill()
        self.wait()
        self.returncode = -signal.SIGSTOP
        return self.returncode


def is_cause(status: int | None) -> bool:
    """Any other failure may be the echo of an earlier one."""
    return status in (Exit.BAD_INPUT, -signal.SIGKILL, -signal.SIGSTOP)


def once_stopped(status: int) -> int:
    """A worker that dies of the signal to stop is still starting up, and has nothing to save."""
    return Exit.START_AGAIN if status in (-signal.SIGTERM, -signal.SIGHUP) else status


@contextlib.contextmanager
def process_group() -> Iterator[Callable[..., Worker]]:
    """Gives `start(command, added environment, log)`. What it starts dies when the block or this process ends.

    The group's leader waits for its stdin to close, which even `kill -9` of the launcher brings about. It
    sends SIGKILL, because on SIGTERM a worker would try to save together with peers that are dead.
    """
    script = "trap '' HUP INT TERM; read _; kill -s KILL 0"
    leader = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, process_group=0)
    workers: list[Worker] = []

    def start(
        command: Sequence[str],
        environment: Mapping[str, str],
        log: IO[bytes] | None,
        keep_stdout: bool = False,
    ) -> Worker:
        try:
            worker = Worker(
                command,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=None if keep_stdout else log,
                stderr=log,
                process_group=leader.pid,
            )
        except (FileNotFoundError, PermissionError) as error:
            raise InputError(f"Cannot run {command[0]}: {error.strerror}. Check the command.") from error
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
def stop_requests() -> Iterator[list[int]]:
    """A list that grows with each SIGINT and SIGTERM. SIGHUP counts only alone: a shutdown sends it with SIGTERM."""
    stops: list[int] = []

    def receive(number: int, _: object) -> None:
        if stops == [signal.SIGHUP]:
            stops[0] = number
        elif not stops or number != signal.SIGHUP:
            stops.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, receive) for number in numbers}
    try:
        yield stops
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_tool(
    command: Sequence[str], seconds: float, if_missing: str, title: str = "", **options: Any
) -> subprocess.CompletedProcess[Any]:
    """Captures the output, and leaves the exit status to the caller. `options` go to `subprocess.run`."""
    try:
        return subprocess.run(command, timeout=seconds, capture_output=True, **options)
    except FileNotFoundError:
        raise InputError(f"{command[0]} is not on the PATH. {if_missing}") from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{title or command[0]} did not answer within {seconds:g} s") from None


def wait_until(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
