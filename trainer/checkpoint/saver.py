"""Saves to one tier in the background, one at a time. Every host learns the same outcome."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from ...configs.errors import RunError
from ...journal import Journal
from ...journal.faults import without_secrets
from .. import hosts
from ..progress import say
from ..recovery.setbacks import Miscomputed
from ..state import TrainState
from .arrays import checksums_of
from .audit import Audit
from .cadence import Cadence
from .tiers import Durable, Tier

RETRY_SECONDS = (1, 4, 16)


class SaveFailed(RunError):
    """Every retry has failed too."""


class Saver:
    def __init__(self, tier: Tier, cadence: Cadence, journal: Journal, fence: Callable[[], None]) -> None:
        """`fence` returns only if the run folder is still this job's."""
        self.tier, self.cadence, self._journal, self._fence = tier, cadence, journal, fence
        self.saved_step: int | None = None
        self._background = ThreadPoolExecutor(1, tier.event, hosts.open_channel, (tier.event,))
        self._finishing: Future[str | None] | None = None
        self._step = self._failures = 0

    def save(self, step: int, state: TrainState, audit: Audit, record: dict[str, Any]) -> None:
        """Returns once the state is in host memory."""
        self.settle()
        began = time.monotonic()
        suspect = bool(state.health.suspect)
        starting: Future[Callable[[], None]] = Future()
        try:
            starting.set_result(self.tier.start(step, state))
        except Exception as error:
            starting.set_exception(error)
        self._step, blocked = step, time.monotonic() - began
        self.cadence.restart(step)
        self._finishing = self._background.submit(
            self._finish, step, lambda: starting.result()(), audit, record, suspect, began, blocked
        )

    def finished(self) -> bool:
        return bool(self._finishing and self._finishing.done())

    def settle(self) -> None:
        """Waits for the save in flight. If it has failed, the next one comes soon."""
        finishing, self._finishing = self._finishing, None
        if not finishing:
            return
        if not (error := finishing.result()):
            self.saved_step, self._failures = self._step, 0
            return
        self._journal.event(f"{self.tier.event}_failed", step=self._step, error=error)
        message = f"Cannot save {self.tier.path(self._step)}: {error}."
        if self._failures == len(RETRY_SECONDS):
            raise SaveFailed(
                f"{message} Older checkpoints are untouched. Free some space, or check the storage."
            )
        say(f"{message} Trying again.")
        self.cadence.retry_at = time.monotonic() + RETRY_SECONDS[self._failures]
        self._failures += 1

    def close(self) -> None:
        # After an exception the other hosts may never answer.
        self._background.shutdown(wait=not hosts.several())

    def _finish(
        self,
        step: int,
        wait: Callable[[], None],
        audit: Audit,
        record: dict[str, Any],
        suspect: bool,
        began: float,
        blocked: float,
    ) -> str | None:
        def commit() -> None:
            self._fence()
            self._journal.flush()  # A resume from this step will never write these metrics again.
            durable = isinstance(self.tier, Durable)
            details = self.tier.commit(
                step, record | {"checksums": checksums_of(audit)} if durable else record
            )
            seconds = time.monotonic() - began
            self.cadence.measured(blocked, seconds)
            self._journal.event(
                self.tier.event, step=step, seconds=round(seconds, 3), blocked=round(blocked, 3), **details
            )
            if durable:
                say(f"Saved step {step}.")

        error = next(filter(None, hosts.gather(_error_of(wait))), None)
        audit = jax.device_get(audit)
        sound = audit.finite and not audit.outvoted.any()
        if sound and not error:
            error = hosts.from_leader(_error_of(commit) if hosts.is_leader() else None)
        # What is left now goes at the next save, or the next start.
        with contextlib.suppress(Exception):
            if error or not sound:
                self.tier.discard(step)
            elif not suspect:  # Or a rollback may need an older one.
                self.tier.prune(step)
        hosts.barrier("settled")
        if not audit.finite:
            raise RunError(
                f"The weights are no longer finite at step {step}, so they were not saved. "
                "Lower optimizer.lr; the run resumes from its last checkpoint."
            )
        if not sound:
            raise Miscomputed.among_replicas(step, audit.outvoted)
        return error


def _error_of(action: Callable[[], None]) -> str | None:
    try:
        action()
    except Exception as error:  # The errors of TensorStore, gcsfs and google-auth share no narrower base.
        where = f" on {hosts.name()}" * hosts.several()
        return without_secrets(" ".join(str(error).split()) or repr(error))[:300] + where
    return None
