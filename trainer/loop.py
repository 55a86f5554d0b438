"""The training loop. Between log lines it only hands work to the devices, and never waits for them."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from ..configs.errors import RunError
from ..journal import Journal
from ..journal.faults import without_secrets
from ..planner.counts import parameters
from ..sharding.layout import Layout
from . import hosts
from .checkpoint.record import make_record
from .checkpoint.saver import Saver
from .data.batches import TrainBatches
from .data.feed import feed
from .evaluate import evaluate
from .interrupts import stop_requests
from .memory import explaining_shortage
from .program import Program
from .progress import progress_line, say, speed_metrics
from .start import Start
from .state import TrainState
from .step import Metrics

_MOST_SKIPPED = 20


class Loop:
    def __init__(self, start: Start) -> None:
        self.start, self.config = start, start.config
        self.devices = jax.devices()
        self.mesh = self.config.mesh_on(len(self.devices))
        self.program = Program(self.config, Layout.of(self.mesh, self.devices))
        self.journal: Journal | None = None

    def run(self) -> TrainState:
        with contextlib.ExitStack() as stack:
            if hosts.is_leader():
                self.journal = stack.enter_context(self._open_folder())
            hosts.barrier("folder ready")
            try:
                stack.enter_context(explaining_shortage(self.program))
                compiling = stack.enter_context(ThreadPoolExecutor(1)).submit(self.program.compile)
                state = self._first_state()
                if self.start.step < self.config.run.steps:
                    state = self._train(compiling.result(), state)
            except Exception as error:
                self._event("fault", error=without_secrets(str(error))[:1000])
                raise
            self._event("end" if state.step == self.config.run.steps else "stop", step=int(state.step))
        return self.program.to_stored(state)

    def _train(self, train_step: jax.stages.Compiled, state: TrainState) -> TrainState:
        config, last = self.config, self.config.run.steps
        read = TrainBatches(config.data, self.start.corpus, config.run.seed).read
        with (
            stop_requests() as should_stop,
            feed(read, range(self.start.step, last), self.program.batch, config.data) as batches,
            contextlib.closing(Saver(config.checkpoint, self.start.folder, self.journal)) as saver,
        ):
            timed_from = self.start.step
            timed_at = saved_at = time.monotonic()
            for step, batch in enumerate(batches, self.start.step + 1):
                state, metrics = train_step(state, batch)

                stopping = should_stop(step)
                evaluating = bool(self.start.corpus.eval) and (step % config.eval.every == 0 or step == last)
                logging = evaluating or step % config.log.every == 0 or step == last
                due = self._save_is_due(step, logging, time.monotonic() - saved_at)
                saving = due or stopping or step == last
                if not (logging or saving):
                    continue

                skipped = int(state.skipped)
                seconds = (time.monotonic() - timed_at) / (step - timed_from)
                if logging:
                    self._log(step, metrics, seconds, self._evaluate(state) if evaluating else {})
                    saver.check()
                if skipped >= _MOST_SKIPPED or (skipped and step == last):
                    raise RunError(
                        f"The loss or its gradient has not been finite since step {step - skipped + 1}. "
                        "Lower optimizer.lr or check the data; the run resumes from its last checkpoint."
                    )
                if saving and not skipped:
                    record = make_record(config, self.start.corpus, step)
                    saver.save(step, self.program.to_stored(state), record)
                    saved_at = time.monotonic()
                if stopping:
                    break
                timed_from, timed_at = step, time.monotonic()
        return state

    def _save_is_due(self, step: int, logging: bool, seconds_since_save: float) -> bool:
        config = self.config.checkpoint
        if config.keep_every and step % config.keep_every == 0:
            return True
        if config.every_seconds is None:
            return step % int(config.every) == 0
        return logging and hosts.from_leader(seconds_since_save >= config.every_seconds)

    def _open_folder(self) -> Journal:
        folder = self.start.folder
        for path in folder.clear_unfinished_checkpoints():
            say(f"Moved an unfinished checkpoint to {path}.")
        self.start.corpus.tokenizer.save(folder.path)
        folder.write_config(self.config.to_yaml())
        return Journal(folder, self.start.step)

    def _first_state(self) -> TrainState:
        origin, kind, count = self.start.origin, self.devices[0].device_kind, len(self.devices)
        size = parameters(self.config.model)
        say(f"{size:,} parameters on {count} x {kind}, mesh={self.mesh}, in {self.start.folder.path}")
        for note in self.program.notes:
            say(note)
        self._event(
            "start", step=self.start.step, device=kind, processes=jax.process_count(), mesh=dict(self.mesh)
        )
        if origin is None:
            return self.program.initialise()
        state = self.program.restore(origin.path)
        self._event("restore", step=origin.step, path=origin.path)
        finished = origin.step == self.config.run.steps
        say(f"Restored {origin.path}." + " The run is finished; raise run.steps to extend it." * finished)
        return state

    def _evaluate(self, state: TrainState) -> dict[str, float]:
        corpus, most = self.start.corpus, self.config.eval.batches
        result = evaluate(self.program, state.params, corpus.eval, corpus.tokenizer.eos_id, most)
        each = {f"eval_loss/{name}": one["loss"] for name, one in result["sets"].items()}
        return {"eval_loss": result["loss"]} | (each if len(each) > 1 else {})

    def _log(self, step: int, metrics: Metrics, seconds: float, evaluation: dict[str, float]) -> None:
        values = {name: value.tolist() for name, value in jax.device_get(metrics).items()}
        row = {"step": step} | values | speed_metrics(self.config, self.devices, step, seconds) | evaluation
        if self.journal:
            self.journal.metrics(row)
        say(progress_line(row, self.config.run.steps))

    def _event(self, name: str, **details: Any) -> None:
        if self.journal:
            self.journal.event(name, **details)
