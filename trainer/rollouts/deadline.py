"""A time limit for a reward, which may wait, loop, or catch whatever is raised in it."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from ...common.time_limit import OutOfTime, time_limit

_AGAIN_SECONDS = 0.1


def call_within[T](seconds: float, function: Callable[[], T]) -> T:
    """Or raises `OutOfTime`. It stays on this thread, and leaves SIGALRM alone: checkers of mathematics need both."""
    if threading.current_thread() is not threading.main_thread():
        with time_limit(seconds):
            return function()
    deadline, running, done = time.monotonic() + seconds, True, threading.Event()

    def interrupt(_: int, frame: FrameType | None) -> None:
        if running and time.monotonic() > deadline and frame and frame.f_code is not call_within.__code__:
            raise OutOfTime

    def wake() -> None:
        while not done.wait(max(deadline - time.monotonic(), _AGAIN_SECONDS)):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    # A regular expression or a huge power lets no other thread run, so the kernel has to count too.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _AGAIN_SECONDS)
    (waker := threading.Thread(target=wake, name="reward's time limit", daemon=True)).start()
    try:
        result = function()
    finally:
        running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()
        waker.join()
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_IGN)  # By default a late one would kill.
    if time.monotonic() > deadline:  # It caught the error, and its scores would depend on when.
        raise OutOfTime
    return result
