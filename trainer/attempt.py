"""One attempt at a run: it finds a state, trains from there, and goes back when a guard says so."""

import time
from collections.abc import Callable

import jax

from ..configs.errors import RunError
from ..configs.families import OwnConfig
from ..journal import Journal
from ..journal.claim import Claim
from ..journal.faults import without_secrets
from ..journal.ledger import Ledger
from ..journal.lines import Row
from ..journal.writer import NoJournal
from ..planner.counts import parameters
from . import hosts
from .checkpoint.saves import Saves
from .interrupts import Interrupts
from .loop import Loop
from .memory import explaining_shortage, release_freed_memory
from .program import Program
from .progress import say
from .recovery.chips import name_suspects
from .recovery.compile_cache import use_compile_cache
from .recovery.history import History
from .recovery.setbacks import Diverged, Miscomputed
from .recovery.watchdog import Watchdog
from .start import Start
from .state import TrainState
from .watch.audience import Audience
from .watch.gauges import planned_step_seconds, usd_per_hour

_BLAME_SECONDS = 3
_NOT_FINITE = "The loss or its gradient has not been finite"


class Attempt:
    def __init__(
        self, start: Start, claim: Claim | None, began: float, callback: Callable[[Row], object] | None
    ) -> None:
        """Only the leader has a claim."""
        self.start, self.config, self._fence = start, start.config, claim.check if claim else lambda: None
        devices = jax.devices()
        use_compile_cache(start.folder)
        self.program = Program.on(self.config, devices)
        self.ledger = Ledger(began, usd_per_hour(self.config, devices))
        self._interrupts, self._callback = Interrupts(), callback
        self.callback_error: Exception | None = None

    def run(self) -> TrainState:
        folder, finished = self.start.folder, False
        with self._open_folder() as journal:
            try:
                watchdog = Watchdog(self.config.recovery.hang_seconds, self.ledger, folder, journal)
                with watchdog, explaining_shortage(self.program):
                    state = self._train(journal, watchdog)
                finished = int(state.step) == self.config.run.steps
                journal.event("end" if finished else "stop", step=int(state.step))
            except Exception as error:
                journal.event("fault", error=without_secrets(str(error))[:1000])
                raise
            finally:
                if hosts.is_leader():
                    self.ledger.store(folder, finished)
        return self.program.to_stored(state, consume=True)

    def _train(self, journal: Journal, watchdog: Watchdog) -> TrainState:
        compiling = self.program.compile_ahead(audit_first=bool(self.start.origin))
        history = History(self.start, self.program, journal, self.ledger)
        state, frozen = self._first_state(history, journal), history.frozen()
        with self.ledger.during("compile"):
            train_step = compiling.result()
            release_freed_memory()
            hosts.barrier("compiled")

        with Audience(self.start, journal, self.ledger, self._call_back) as audience, self._interrupts:
            while True:
                audience.rewind(step := int(state.step))
                if step >= self.config.run.steps:
                    return state
                start = history.start
                loop = Loop(start, self.program, frozen, journal, self.ledger, watchdog, audience)
                try:
                    with Saves(start, self.program, step, journal, self.ledger, self._fence) as saves:
                        return loop.run(train_step, state, saves, self._interrupts.should_stop)
                except (Diverged, Miscomputed) as error:
                    setback = error.with_traceback(None)  # Its frames hold the state, and so its memory.
                del state
                state = self._go_back(history, setback, journal)

    def _call_back(self, row: Row) -> None:
        if self._callback and not self.callback_error:
            try:
                self._callback(row)
            except Exception as error:  # It is raised once the run has saved.
                self.callback_error = error
                self._interrupts.request_stop()

    def _open_folder(self) -> Journal:
        journal, folder = NoJournal(), self.start.folder
        if hosts.is_leader():
            self.start.corpus.tokenizer.save(folder.path)
            folder.write_config(self.config.to_yaml())
            journal = Journal(folder)
            self.ledger.carry_on(folder)
        return journal

    def _first_state(self, history: History, journal: Journal) -> TrainState:
        layout, size = self.program.layout, self._size()
        kind, count = layout.device.device_kind, layout.mesh.size
        say(f"{size} on {count} x {kind}, mesh={layout.sizes}, in {self.start.folder.path}")
        chosen = {
            key: value for key, value in self.program.config.step if value != getattr(self.config.step, key)
        }
        if chosen:
            say(f"The planner chose {' '.join(f'step.{key}={value}' for key, value in chosen.items())}.")
        for note in (*self.start.corpus.notes, *self.program.notes):
            say(note)
        state, source = history.newest()
        step = int(state.step)
        processes, mesh = jax.process_count(), dict(layout.sizes)
        planned = {
            "chosen": chosen,
            "planned_step_seconds": planned_step_seconds(self.program.config, layout),
        }
        planned = {key: value for key, value in planned.items() if value}
        journal.event(
            "start", step=step, device=kind, devices=count, processes=processes, mesh=mesh, **planned
        )
        if source:
            journal.event("restore", step=step, path=source)
            finished = step == self.config.run.steps
            say(f"Restored {source}." + " The run is finished; raise run.steps to extend it." * finished)
        return state

    def _size(self) -> str:
        model, trained = self.config.model, sum(x.size for x in jax.tree.leaves(self.program.stored.params))
        whole = trained if isinstance(model, OwnConfig) else parameters(model)
        return f"{whole:,} parameters" + f", training {trained:,}," * bool(model.lora)

    def _go_back(self, history: History, setback: Diverged | Miscomputed, journal: Journal) -> TrainState:
        if isinstance(setback, Diverged):
            symptom = "The loss has been far too high" if setback.finite else _NOT_FINITE
            return history.go_back(setback, f"{symptom} since step {setback.step}.")
        suspects = name_suspects(setback, self.program)
        journal.event("miscomputed", at=setback.step, symptom=setback.symptom, devices=[*map(str, suspects)])
        who = " or ".join(map(str, suspects[:4])) or "A device that now answers rightly"
        try:
            return history.go_back(
                setback, f"{who} computes wrongly: at step {setback.step}, {setback.symptom}."
            )
        except RunError:
            # A launcher blames the host that fails first, and may go on without it.
            mine = {device.id for device in jax.local_devices()}
            if suspects and not any(device.id in mine for device in suspects):
                time.sleep(_BLAME_SECONDS)
            raise
