"""Turns SIGTERM and Ctrl-C into a request to save and stop, at the same step on every host."""

import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from jax.experimental import multihost_utils

from . import hosts


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Gives a function that every host calls once a step, and that says whether to stop after it."""
    received: list[int] = []

    def receive(number: int, _: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise KeyboardInterrupt
        received.append(number)
        if hosts.several():
            os.kill(os.getpid(), signal.SIGTERM)

    # Among several hosts SIGTERM belongs to JAX's pre-emption service, which picks the step for all.
    numbers = [signal.SIGINT] if hosts.several() else [signal.SIGINT, signal.SIGTERM]
    may_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, receive) for number in numbers if may_handle}
    turns = itertools.count()  # Not steps, which a rollback repeats.

    def should_stop() -> bool:
        return (
            multihost_utils.reached_preemption_sync_point(next(turns)) if hosts.several() else bool(received)
        )

    try:
        yield should_stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
