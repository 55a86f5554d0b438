"""Turns SIGTERM, Ctrl-C and a callback's error into a request to save and stop, at the same step on every host."""

import itertools
import os
import signal
import threading
from typing import Self

from jax.experimental import multihost_utils

from . import hosts


class Interrupts:
    def __init__(self) -> None:
        self._requested = self._interrupted = False
        self._turns = itertools.count()  # Not steps, which a rollback repeats.

    def __enter__(self) -> Self:
        # Among several hosts SIGTERM belongs to JAX's pre-emption service, which picks the step for all.
        numbers = [signal.SIGINT] if hosts.several() else [signal.SIGINT, signal.SIGTERM]
        may_handle = threading.current_thread() is threading.main_thread()
        self._previous = {number: signal.signal(number, self._receive) for number in numbers if may_handle}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def request_stop(self) -> None:
        self._requested = True
        if hosts.several():
            os.kill(os.getpid(), signal.SIGTERM)

    def should_stop(self) -> bool:
        """Every host must ask at the same points."""
        if hosts.several():
            return multihost_utils.reached_preemption_sync_point(next(self._turns))
        return self._requested

    def _receive(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.request_stop()
