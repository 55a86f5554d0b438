"""Saves to one tier in the background, one at a time. Every host learns the same outcome."""

import contextlib
import dataclasses
import math
import shlex
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
from jaxtyping import PyTree

from ..common.errors import Diverged, RunError
from ..configs.run import seconds_in
from ..journal import Journal
from ..journal.faults import without_secrets
from ..planner.totals import best_interval
from ..runtime import hosts
from ..runtime.console import say
from .anomalies import SilentDataCorruption
from .checksums import StateChecksums
from .info import CheckpointInfo
from .tiers import Tier

RETRY_SECONDS = (1, 4, 16)


class SaveFailed(RunError):
    """Every retry has failed too."""


class SaveSchedule:
    """When a tier saves next. Hosts' clocks differ, so the leader turns times into steps for all."""

    def __init__(self, every: int | str, step: int, between_failures: float) -> None:
        self._every, self._between_failures = every, between_failures
        self._blocked, self._seconds = 1.0, 0.0  # A guess, until a save has been measured.
        self.restart(step)

    def restart(self, step: int) -> None:
        self._step, self._saved_at, self.retry_at = step, time.monotonic(), 0.0
        self.next_step = self._multiple() if isinstance(self._every, int) else math.inf

    def measured(self, blocked: float, seconds: float) -> None:
        self._blocked, self._seconds = blocked, seconds

    def propose(self, step: int, step_seconds: float) -> float:
        """The step of the next save, by this host's clock. Any up to `step` means now."""
        if isinstance(self._every, int) and not self.retry_at:
            return self._multiple()
        due_at = self.retry_at or self._saved_at + self.interval()
        return max(step + math.ceil((due_at - time.monotonic()) / step_seconds), self._step + 1)

    def interval(self) -> float:
        # Writing takes the hosts' processors and links from the steps, so it may fill a fifth of the time.
        automatic = max(best_interval(self._blocked, self._between_failures), 5 * self._seconds)
        return automatic if self._every == "auto" else seconds_in(str(self._every)) or 0

    def _multiple(self) -> int:
        return (self._step // int(self._every) + 1) * int(self._every)


class AsyncWriter:
    def __init__(self, tier: Tier, schedule: SaveSchedule, journal: Journal) -> None:
        self.tier, self.schedule, self._journal = tier, schedule, journal
        self.saved_step: int | None = None
        self._background = ThreadPoolExecutor(1, tier.event, hosts.open_channel, (tier.event,))
        self._finishing: Future[str | None] | None = None
        self._step = 0
        self.failed_steps: list[int] = []
        """Since the last save that succeeded."""

    def save(
        self,
        info: CheckpointInfo,
        state: PyTree,
        checksums: StateChecksums,
        fence: Callable[[], None],
        prune: bool,
    ) -> None:
        """Returns once the state is in host memory. It is committed, with its checksums, only if `fence` returns."""
        self.settle()
        step, began = info.step, time.monotonic()
        starting: Future[Callable[[], None]] = Future()
        try:
            starting.set_result(self.tier.start(step, state))
        except Exception as error:
            starting.set_exception(error)
        self._step, blocked = step, time.monotonic() - began
        self.schedule.restart(step)
        self._finishing = self._background.submit(
            self._finish, info, lambda: starting.result()(), checksums, fence, prune, began, blocked
        )

    def finished(self) -> bool:
        return bool(self._finishing and self._finishing.done())

    def settle(self) -> None:
        """Waits for the save in flight. If it has failed, the next one comes soon."""
        finishing, self._finishing = self._finishing, None
        if not finishing:
            return
        if not (error := finishing.result()):
            self.saved_step, self.failed_steps = self._step, []
            return
        self._journal.event(f"{self.tier.event}_failed", step=self._step, error=error)
        message = f"Cannot save {self.tier.path(self._step)}: {error}."
        if len(self.failed_steps) == len(RETRY_SECONDS):
            raise SaveFailed(
                f"{message} Older checkpoints are untouched. Free some space, or check the storage."
            )
        say(f"{message} Trying again.")
        self.schedule.retry_at = time.monotonic() + RETRY_SECONDS[len(self.failed_steps)]
        self.failed_steps.append(self._step)

    def close(self, wait: bool = True) -> None:
        # After an exception the other hosts may never answer.
        self._background.shutdown(wait=wait and not hosts.several())

    def _finish(
        self,
        info: CheckpointInfo,
        wait: Callable[[], None],
        checksums: StateChecksums,
        fence: Callable[[], None],
        prune: bool,
        began: float,
        blocked: float,
    ) -> str | None:
        step = info.step

        def commit() -> None:
            fence()
            self._journal.flush()  # A resume from this step will never write these metrics again.
            details = self.tier.commit(dataclasses.replace(info, checksums=checksums.by_name()))
            seconds = time.monotonic() - began
            self.schedule.measured(blocked, seconds)
            self._journal.event(
                self.tier.event, step=step, seconds=round(seconds, 3), blocked=round(blocked, 3), **details
            )
            if self.tier.durable:
                say(f"Saved step {step}.")

        error = hosts.first(_error_of(wait))
        checksums = jax.device_get(checksums)
        intact = checksums.finite and not checksums.outvoted.any()
        if intact and not error:
            error = hosts.from_leader(_error_of(commit) if hosts.is_leader() else None)
        # What is left now goes at the next save, or the next start.
        with contextlib.suppress(Exception):
            if error or not intact:
                _error_of(fence)  # It finds the folder, should that have moved.
                self.tier.discard(step)
            elif prune:
                self.tier.prune(step)
        hosts.barrier("settled")
        if not checksums.finite:
            raise Diverged(
                f"The weights are no longer finite at step {step}, so they were not saved. "
                f"To find the cause, run `meshrun debug {shlex.quote(str(info.folder.path))} --step {step}`. "
                "Lower optimizer.lr; the run resumes from its last checkpoint."
            )
        if not intact:
            raise SilentDataCorruption.among_replicas(step, checksums.outvoted)
        return error


def _error_of(action: Callable[[], None]) -> str | None:
    try:
        action()
    except Exception as error:  # The errors of TensorStore, gcsfs and google-auth share no narrower base.
        where = f" on {hosts.name()}" if hosts.several() else ""
        return without_secrets(" ".join(str(error).split()) or repr(error))[:300] + where
    return None
