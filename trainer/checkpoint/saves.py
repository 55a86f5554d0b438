"""All the saving of a stretch of training: which tier, when, and what a failure leads to."""

import time
from collections.abc import Callable
from typing import Any, Self

from ...journal import Journal
from ...journal.ledger import Ledger
from ...planner.failures import seconds_between_failures
from .. import hosts
from ..program import Program
from ..progress import say
from ..recovery.setbacks import Diverged, Miscomputed
from ..start import Start, local_signature
from ..state import TrainState
from .cadence import Cadence
from .record import make_record
from .saver import SaveFailed, Saver
from .tiers import Durable, Local, Tier


class Saves:
    def __init__(
        self,
        start: Start,
        program: Program,
        step: int,
        journal: Journal,
        ledger: Ledger,
        fence: Callable[[], None],
    ) -> None:
        self._start, self._program, self._ledger = start, program, ledger
        config, wall = start.config.checkpoint, sum(ledger.seconds().values())
        failures = seconds_between_failures(program.layout.mesh.size, ledger.restarts, wall)
        tiers: list[tuple[Tier, int | str]] = [(Durable(config, start.folder), config.every)]
        if config.local_dir:
            tiers.append((Local(config.local_dir, start.folder), config.local_every))
        self._savers = [Saver(tier, Cadence(every, step, failures), journal, fence) for tier, every in tiers]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        try:
            if isinstance(error, Diverged | Miscomputed):
                with self._ledger.during("save"):
                    for saver in self._savers[:]:
                        self._settle(saver)
        finally:
            for saver in self._savers:
                saver.close()

    def due(self, step: int) -> Saver | None:
        keep_every = self._start.config.checkpoint.keep_every
        if keep_every and step % keep_every == 0:
            return self._savers[0]
        return next((saver for saver in self._savers if step >= saver.cadence.next_step), None)

    def review(self, step: int, step_seconds: float) -> None:
        """Hears how the saves in flight have ended, and plans the next ones."""
        savers = self._savers[:]
        for saver, finished in zip(savers, hosts.from_leader([s.finished() for s in savers]), strict=True):
            if finished:
                self._settle(saver)
        proposed = hosts.from_leader([saver.cadence.propose(step, step_seconds) for saver in self._savers])
        for saver, next_step in zip(self._savers, proposed, strict=True):
            saver.cadence.next_step = next_step

    def save(self, saver: Saver, step: int, state: TrainState) -> None:
        start = self._start
        with self._ledger.during("save"):
            self._settle(saver)
            if saver not in self._savers:
                return
            record: dict[str, Any] = {"useful_seconds": round(self._ledger.seconds()["steps"], 3)}
            if isinstance(saver.tier, Local):
                record |= {"signature": local_signature(start, self._program.layout.sizes, step)}
            else:
                record |= make_record(start.config, start.corpus, step)
            stored = self._program.to_stored(state)
            saver.save(step, stored, self._program.forms.audit(stored), record)
            for faster in self._savers[1:]:
                faster.cadence.restart(step)
            # Or the watchdog of a quicker host would count this against its next step.
            hosts.barrier("copied")

    def save_for_good(self, step: int, state: TrainState) -> None:
        """Returns only once that step is in the run folder."""
        durable = self._savers[0]
        with self._ledger.during("save"):
            for saver in self._savers[:]:
                self._settle(saver)
            while durable.saved_step != step:
                time.sleep(max(durable.cadence.retry_at - time.monotonic(), 0))
                self.save(durable, step, state)
                durable.settle()
        if (config := self._start.config.checkpoint).local_dir:
            Local(config.local_dir, self._start.folder).clear()

    def _settle(self, saver: Saver) -> None:
        try:
            saver.settle()
        except SaveFailed as error:
            if saver is self._savers[0]:
                raise
            say(f"{error} The run goes on without checkpoint.local_dir.")
            self._savers.remove(saver)
            saver.close()
