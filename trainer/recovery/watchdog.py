"""Ends a run that has stopped making progress, so that its launcher, or the script that called it, can go on."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax

from ...common.errors import Exit, RunError
from ...common.paths import is_remote
from ...journal import Journal, RunFolder
from ...journal.faults import record_fault
from ...journal.goodput import GoodputTracker
from ...runtime import hosts
from ...runtime.console import in_notebook, unheard
from ...runtime.signals import on_main_thread, raising_in_main_thread
from .peers import Peers, Position

_TICK = 0.1
_OF_A_STEP, _OF_THE_FLOOR = 10, 30
# For every host to hear of a hang and dump its stacks, before the first exit has the launcher kill the rest.
_GRACE_SECONDS = 3
_STDERR = 2
_DOING = {"data": "reading data", "steps": "in a step", "save": "saving", "eval": "evaluating"}


def is_ready(array: Any) -> bool:
    return array.is_ready()  # `jax.Array` does not declare it.


class _Hang(BaseException):
    """No `Exception`, which the code that hangs might take for a failure of its own, such as a damaged file."""


class Watchdog:
    """Progress is a result from the devices, or a change of activity in the goodput tracker.

    One thread only watches. Another talks to storage and to the other hosts, either of which may be what hangs.
    """

    def __init__(
        self, floor_seconds: float, goodput: GoodputTracker, folder: RunFolder, journal: Journal
    ) -> None:
        self._floor, self._goodput, self._folder, self._journal = floor_seconds, goodput, folder, journal
        self._peers = Peers(journal, goodput, window=floor_seconds / 6)
        self._awaited: deque[jax.Array] = deque()
        self._step_seconds: float | None = None
        self._overslept = 0.0
        self.step, self.hung, self._paused = 0, False, False
        self._done, self._alarm = threading.Event(), threading.Lock()
        self._threads = [threading.Thread(target=each, daemon=True) for each in (self._watch, self._report)]
        self._last_resort = threading.Timer(5 * _GRACE_SECONDS, os._exit, [Exit.FAILED])
        self._handlers = contextlib.ExitStack()
        self._raise: Callable[[BaseException], None] | None = None

    def __enter__(self) -> Self:
        if on_main_thread() and not hosts.may_exit():
            self._raise = self._handlers.enter_context(raising_in_main_thread())
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._done.set()
        self._handlers.close()
        if self._raise:
            self._last_resort.cancel()
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)
        if isinstance(error, _Hang):
            raise RunError(f"{error} The run resumes from its last checkpoint.") from None

    def expect(self, result: jax.Array) -> None:
        self._awaited.append(result)

    def progress(self) -> None:
        """For work that gives no array to expect."""
        self._goodput.changes += 1

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around work that has a time limit of its own, or that the steps so far say nothing about."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self.progress()
            self._paused = before

    def limit(self) -> float:
        activity = self._goodput.activity
        if not self._paused and (
            activity == "data" or (activity == "steps" and self._step_seconds is not None)
        ):
            return max(self._floor, _OF_A_STEP * (self._step_seconds or 0))
        return _OF_THE_FLOOR * max(self._floor, self._step_seconds or 0)

    def _watch(self) -> None:
        quiet = since_result = 0.0
        changes, woke = self._goodput.changes, time.monotonic()
        while not self._done.wait(_TICK):
            slept, woke = time.monotonic() - woke, time.monotonic()
            # A laptop that was asleep has not hung.
            quiet += min(slept, 1)
            if self._goodput.activity in ("steps", "data"):
                since_result += min(slept, 1)
                self._overslept += max(slept - 1.5 * _TICK, 0)
            if self._awaited and is_ready(self._awaited[0]):
                while self._awaited and is_ready(self._awaited[0]):
                    self._awaited.popleft()
                self._step_seconds = max(since_result, 0.9 * (self._step_seconds or 0))
                quiet = since_result = 0
            if changes != self._goodput.changes:
                changes, quiet = self._goodput.changes, 0
            if quiet > self.limit():
                self._sound_the_alarm(f"has made no progress for {quiet:.0f} s")
                quiet = 0

    def _report(self) -> None:
        # A bucket takes one write a second to an object, and bills each.
        goodput_seconds, stored = 10 if is_remote(self._folder.path) else 1, 0.0
        while not self._done.wait(1):
            if hosts.launched():
                # Code that hangs while it holds the interpreter's lock stops these threads too. Not this timer.
                faulthandler.dump_traceback_later(2 * self.limit() + 30, exit=True, file=_STDERR)
            if hosts.is_leader() and time.monotonic() - stored >= goodput_seconds:
                stored = time.monotonic()
                self._goodput.store(self._folder)
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # JAX ends a job whose leader is gone.
                if alarm := hosts.several() and self._peers.exchange(self._position()):
                    self._sound_the_alarm(alarm)
        if hosts.launched():
            faulthandler.cancel_dump_traceback_later()

    def _position(self) -> Position:
        stalled = self._overslept + self._goodput.seconds()["data"]
        return Position(hosts.name(), self.step, self._goodput.activity, stalled, time.monotonic())

    def _sound_the_alarm(self, reason: str) -> None:
        with unheard():
            print(f"meshrun: the job {reason}. The stacks of {hosts.name()}:", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(_STDERR)
        if in_notebook():  # Nothing would start it again, and its user would lose the rest.
            return
        self._alarm.acquire()
        self._last_resort.start()  # What follows may hang too, and a wait may be deaf to signals.
        position = self._position()
        suspect = self._peers.at_alarm(position, reason, _GRACE_SECONDS) if hosts.several() else position
        doing = "silent" if suspect.activity == "silent" else _DOING.get(suspect.activity, "starting")
        message = f"The job {reason}: {suspect.host} is {doing}, at step {suspect.step}."
        with unheard():
            print(f"meshrun: {message}", file=sys.stderr, flush=True)
        if hosts.is_leader():
            self._journal.event("hang", host=suspect.host, step=suspect.step, activity=suspect.activity)
            record_fault(self._folder, message)
            self._journal.flush()
        if self._raise:
            self.hung = True
            self._raise(_Hang(message))
            self._done.wait()
            return
        if hosts.several():  # A launcher blames the host that fails first.
            time.sleep(1 if suspect.host == position.host else _GRACE_SECONDS)
        os._exit(Exit.FAILED)
