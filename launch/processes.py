"""Child processes that never outlive their parent, and the waiting that goes with them."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

from ..configs.errors import InputError

POLL_SECONDS = 0.01

type Start = Callable[..., subprocess.Popen[bytes]]


@contextlib.contextmanager
def process_group() -> Iterator[Start]:
    """Gives `start(command, added environment, log)`. What it starts dies when the block or this process ends.

    The group's leader waits for its stdin to close, which even `kill -9` of the launcher brings about. It
    sends SIGKILL, because on SIGTERM a worker would try to save together with peers that are dead.
    """
    script = "trap '' HUP INT TERM; read _; kill -s KILL 0"
    leader = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, process_group=0)
    workers: list[subprocess.Popen[bytes]] = []

    def start(
        command: Sequence[str],
        environment: Mapping[str, str],
        log: IO[bytes] | None,
        keep_stdout: bool = False,
    ) -> subprocess.Popen[bytes]:
        try:
            worker = subprocess.Popen(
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


def wait_until(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
