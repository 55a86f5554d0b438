"""A limit on how long somebody else's Python may run, in any thread. A signal would reach only the main one."""

import contextlib
import ctypes
import threading
import time
from collections.abc import Iterator

_TICK = 0.1
_left: dict[int, float] = {}
_lock = threading.Lock()
_watcher: threading.Thread | None = None


class OutOfTime(BaseException):
    """No `Exception`, which the code that runs too long might catch."""


@contextlib.contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    global _watcher
    thread = threading.get_ident()
    try:
        with _lock:
            _left[thread] = seconds
            if not (_watcher and _watcher.is_alive()):
                _watcher = threading.Thread(target=_watch, name="time limit", daemon=True)
                _watcher.start()
        yield
    finally:
        with _lock:
            _left.pop(thread, None)


def _watch() -> None:
    """Counts ticks, so that a process that was suspended has not run out of time."""
    while True:
        time.sleep(_TICK)
        with _lock:
            for thread in [*_left]:
                _left[thread] -= _TICK
                if _left[thread] < 0:
                    del _left[thread]
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(thread), ctypes.py_object(OutOfTime)
                    )
