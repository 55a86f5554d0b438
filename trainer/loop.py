"""The training loop. Between log lines it only hands work to the devices, and never waits for them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
from jax.profiler import TraceAnnotation

from ..journal import Journal
from ..journal.ledger import Ledger
from ..models.blueprint import Params
from .checkpoint.saves import Saves
from .data.batches import TrainBatches
from .data.feed import feed
from .evaluate import evaluate
from .program import Program
from .recovery.chips import ChipChecks
from .recovery.health import Health
from .recovery.setbacks import Diverged
from .recovery.watchdog import Watchdog, is_ready
from .start import Start
from .state import TrainState
from .tasks import Batch, make_task
from .watch.audience import Audience
from .watch.profiler import Profiler
from .watch.timeline import DATA, PAUSE


@dataclass(frozen=True)
class Loop:
    start: Start
    program: Program
    frozen: Params
    journal: Journal
    ledger: Ledger
    watchdog: Watchdog
    audience: Audience

    def run(
        self,
        train_step: jax.stages.Compiled,
        state: TrainState,
        saves: Saves,
        should_stop: Callable[[], bool],
    ) -> TrainState:
        """Trains until the last step or a request to stop, and saves. Raises a setback instead, if there is one."""
        config, corpus = self.start.config, self.start.corpus
        first, last, check_every = int(state.step), config.run.steps, config.recovery.check_every
        chips = ChipChecks(self.program, first, self.journal, self.ledger)
        read = TrainBatches(make_task(config), corpus).read
        with (
            Profiler(self.program, train_step, self.start.folder, self.journal) as profiler,
            feed(read, range(first, last), self.program.batch, config.data) as batches,
            self.ledger.during("steps"),
        ):
            timed_from, timed_at = first, self.ledger.seconds()
            for step in range(first + 1, last + 1):
                self.watchdog.step = step
                with profiler.step(step, state.step):
                    batch = self._next(batches, state)
                    if check_every and step % check_every == 0:
                        state, metrics = chips.checked(
                            lambda s, batch=batch: train_step(s, batch, self.frozen), state, step
                        )
                    else:
                        state, metrics = train_step(state, batch, self.frozen)
                self.watchdog.expect(metrics["loss"])

                ending = should_stop() or step == last
                evaluating = bool(corpus.eval) and (step % config.eval.every == 0 or step == last)
                logging = evaluating or step % config.log.every == 0 or step == last
                if not (logging or ending or saves.due(step)):
                    continue

                health = jax.device_get(state.health)
                seconds, waiting = self._pace(timed_at, step - timed_from)
                if logging:
                    values = {name: value.tolist() for name, value in jax.device_get(metrics).items()}
                    values |= self._evaluate(state) if evaluating else {}
                    self.audience.log(step, values, seconds, waiting)
                _check(health, step, last)
                if ending or should_stop():
                    profiler.stop()
                    saves.save_for_good(step, state)
                    break
                saves.review(step, seconds)
                # While updates keep being skipped there is nothing new to save.
                if health.skipped <= 1 and (saver := saves.due(step)):
                    with TraceAnnotation(PAUSE):
                        saves.save(saver, step, state)
                    saves.review(step, seconds)
                timed_from, timed_at = step, self.ledger.seconds()
        return state

    def _next(self, batches: Iterator[Batch], state: TrainState) -> Batch:
        # A wait costs nothing while the devices still have work.
        with self.ledger.during("data", counts=lambda: is_ready(state.step)), TraceAnnotation(DATA):
            return next(batches)

    def _pace(self, then: dict[str, float], steps: int) -> tuple[float, float]:
        """Seconds for a step since then, and how many of them went to waiting for data."""
        now = self.ledger.seconds()
        stepping, waiting = ((now[activity] - then[activity]) / steps for activity in ("steps", "data"))
        return stepping + waiting, waiting

    def _evaluate(self, state: TrainState) -> dict[str, float]:
        with self.ledger.during("eval"), TraceAnnotation(PAUSE):
            result = evaluate(
                self.program, state.params, self.frozen, self.start.corpus, self.watchdog.expect
            )
        sets = result.pop("sets")
        named = {"": result} | ({f"/{name}": one for name, one in sets.items()} if len(sets) > 1 else {})
        return {
            f"eval_{key}{name}": one[key] for name, one in named.items() for key in one if key != "tokens"
        }


def _check(health: Health, step: int, last: int) -> None:
    if health.onset:
        raise Diverged(int(health.onset), finite=bool(health.skipped <= step - health.onset))
    if health.skipped and step == last:  # No later step will show whether the weights are at fault.
        raise Diverged(step - int(health.skipped) + 1, finite=False)
