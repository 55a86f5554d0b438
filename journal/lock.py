"""One job at a time on a run folder.

The holder keeps rewriting `claims/N`. Whoever finds that it has stopped creates `claims/N+1`, which only one
can, and the old holder, should it wake, sees that and ends.
"""

import contextlib
import json
import os
import socket
import sys
import threading
import time
from typing import Any, Self

import psutil

from ..common.errors import Exit, InputError
from ..common.paths import is_remote, same_folder
from ..common.storage import children, create_exclusively, fresh, make_folder, write_atomically
from .folder import RunFolder, TakenOver

RENEW_SECONDS = 2.0
_RENEWALS_MISSED = 6
_LONG_AGO_SECONDS = 120  # More than two hosts' clocks differ by.


class RunLock:
    def __init__(self, folder: RunFolder, patience: float = 0, may_exit: bool = True) -> None:
        """Waits `patience` seconds for a job on another host to end, as one that is being replaced soon will.

        If the lock is lost and it `may_exit`, the process ends on the spot. Otherwise the folder refuses writes.
        """
        self._folder, self._may_exit = folder, may_exit
        make_folder(folder.claims_path)
        while True:
            self._number = wait_until_free(folder, patience) + 1
            with contextlib.suppress(FileExistsError):
                create_exclusively(folder.claims_path / str(self._number), _holder(folder))
                break
        self._descriptor = None if is_remote(folder.path) else os.open(folder.path, os.O_RDONLY)
        self._following = threading.Lock()
        self._released = threading.Event()
        self._renewing = threading.Thread(target=self._renew, name="lock", daemon=True)
        self._renewing.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewing.join()
        self._follow_a_move()
        self._folder.taken_over = True  # A save that hung may yet wake up.
        if self._descriptor is not None:
            os.close(self._descriptor)
        with contextlib.suppress(Exception):  # A claim that stays behind blocks nobody for long.
            for number in sorted(_numbers(self._folder)):
                if number <= self._number:
                    (self._folder.claims_path / str(number)).unlink(missing_ok=True)

    def check(self) -> None:
        """Returns only if the folder is still this job's."""
        self._follow_a_move()
        if max(_numbers(self._folder), default=0) > self._number:
            self._folder.taken_over = True
            if self._may_exit:
                print(f"meshrun: {TakenOver(self._folder.path)}", file=sys.stderr, flush=True)
                os._exit(Exit.BAD_INPUT)
        self._folder.require_ours()

    def _renew(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(Exception):  # Failing storage is a save's to report.
                self.check()
                write_atomically(self._folder.claims_path / str(self._number), [_holder(self._folder)])

    def _follow_a_move(self) -> None:
        """Linux knows where an open folder is now, unless it has left its file system."""
        with self._following, contextlib.suppress(OSError):
            if self._descriptor is not None and not self._folder.taken_over:
                now = os.readlink(f"/proc/self/fd/{self._descriptor}")
                if os.path.isdir(now) and not same_folder(now, self._folder.path):
                    self._folder.follow(now)


def wait_until_free(folder: RunFolder, patience: float = 0) -> int:
    """The number of the dead job's claim, or 0. Raises InputError if a job lives."""
    give_up_at, seen, unchanged = time.monotonic() + patience, None, 0
    while number := max(_numbers(folder), default=0):
        holder = _read(folder, number)
        if holder.get("host") == socket.gethostname():
            copied = not same_folder(holder.get("folder", folder.path), folder.path)
            if living_process(holder["pid"], holder["born"]) and not copied:
                raise _refusal(folder, holder)
            break
        if seen and holder and holder != seen and time.monotonic() > give_up_at:
            raise _refusal(folder, holder)
        seen, unchanged = holder, unchanged + 1 if holder == seen else 0
        if unchanged >= _RENEWALS_MISSED or time.time() - holder.get("time", time.time()) > _LONG_AGO_SECONDS:
            break
        time.sleep(RENEW_SECONDS)
    return number


def is_held(folder: RunFolder) -> bool:
    try:
        wait_until_free(folder)
    except InputError:
        return True
    return False


def _holder(folder: RunFolder) -> bytes:
    here = {"host": socket.gethostname(), "pid": os.getpid(), "born": psutil.Process().create_time()}
    return json.dumps(here | {"time": time.time(), "folder": str(folder.path)}).encode()


def living_process(pid: int, born: float) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        # Its number may since have gone to another process.
        if abs(process.create_time() - born) < 2 and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def _numbers(folder: RunFolder) -> list[int]:
    return [int(path.name) for path in children(folder.claims_path) if path.name.isdecimal()]


def _read(folder: RunFolder, number: int) -> dict[str, Any]:
    """Empty for a claim that is being created, or has just been given up."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(fresh(folder.claims_path / str(number)).read_bytes())
    return {}


def _refusal(folder: RunFolder, holder: dict[str, Any]) -> InputError:
    return InputError(
        f"{folder.path} is in use by another job: process {holder['pid']} on {holder['host']}. "
        "Stop that job, or set another run.dir."
    )
