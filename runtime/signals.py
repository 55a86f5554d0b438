"""Signals: those that ask a run to stop, and one that breaks the main thread out of a wait."""

import itertools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from jax.experimental import multihost_utils

from . import hosts


class Interrupts:
    """Turns a signal or a callback's error into a request to save and stop, at the same step on every host.

    A sweep enters it around its runs, and each run again, so that no request is lost between two.
    """

    def __init__(self) -> None:
        self._requested = self._interrupted = self._agreed = False
        self._turns = itertools.count()  # Not steps, which a rollback repeats.
        self._previous: list[dict[signal.Signals, Any]] = []

    def __enter__(self) -> Self:
        # Among several hosts SIGTERM belongs to JAX's preemption service, which picks the step for all.
        numbers = [signal.SIGINT] if hosts.several() else [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
            numbers.append(signal.SIGHUP)
        self._previous.append({n: signal.signal(n, self._receive) for n in numbers if on_main_thread()})
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.pop().items():
            signal.signal(number, handler)

    def request_stop(self) -> None:
        self._requested = True
        if hosts.several():
            os.kill(os.getpid(), signal.SIGTERM)

    def should_stop(self) -> bool:
        """Every host must ask at the same points."""
        if hosts.several():
            # It is true only once, and a rollback may come between that and the save.
            self._agreed = self._agreed or multihost_utils.reached_preemption_sync_point(next(self._turns))
            return self._agreed
        return self._requested

    def _receive(self, number: int, _: object) -> None:
        if number == signal.SIGINT and self._interrupted:
            raise KeyboardInterrupt
        self._interrupted |= number == signal.SIGINT
        self.request_stop()


def on_main_thread() -> bool:
    """No other may handle signals."""
    return threading.current_thread() is threading.main_thread()


@contextmanager
def raising_in_main_thread() -> Iterator[Callable[[BaseException], None]]:
    """Gives a function with which any thread raises an error in the main one, even while that waits."""
    errors: list[BaseException] = []

    def receive(*_: object) -> None:
        if errors:
            raise errors.pop()

    def send(error: BaseException) -> None:
        errors.append(error)
        signal.pthread_kill(main, signal.SIGURG)  # Ignored by default, so a late one does no harm.

    main, previous = threading.get_ident(), signal.signal(signal.SIGURG, receive)
    try:
        yield send
    finally:
        signal.signal(signal.SIGURG, previous)
