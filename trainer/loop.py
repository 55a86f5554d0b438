"""The training loop. Between log lines it only hands work to the devices, and never waits for them."""

from collections.abc import Callable, Iterator

import jax

from ..journal import Journal
from ..journal.ledger import Ledger
from ..models.blueprint import Params
from .checkpoint.saves import Saves
from .data.batches import TrainBatches
from .data.feed import feed
from .evaluate import evaluate
from .program import Program
from .progress import progress_line, say, speed_metrics
from .recovery.chips import ChipChecks
from .recovery.health import Health
from .recovery.setbacks import Diverged
from .recovery.watchdog import Watchdog, is_ready
from .start import Start
from .state import TrainState
from .step import Metrics
from .tasks import Batch, make_task


class Loop:
    def __init__(
        self,
        start: Start,
        program: Program,
        frozen: Params,
        journal: Journal,
        ledger: Ledger,
        watchdog: Watchdog,
    ) -> None:
        self.config, self.corpus, self.program, self.frozen = start.config, start.corpus, program, frozen
        self.journal, self.ledger, self.watchdog = journal, ledger, watchdog

    def run(
        self,
        train_step: jax.stages.Compiled,
        state: TrainState,
        saves: Saves,
        should_stop: Callable[[], bool],
    ) -> TrainState:
        """Trains until the last step or a request to stop, and saves. Raises a setback instead, if there is one."""
        config, first, last = self.config, int(state.step), self.config.run.steps
        chips, check_every = (
            ChipChecks(self.program, first, self.journal, self.ledger),
            config.recovery.check_every,
        )
        read = TrainBatches(make_task(config), self.corpus).read
        with (
            feed(read, range(first, last), self.program.batch, config.data) as batches,
            self.ledger.during("steps"),
        ):
            timed_from, timed_at = first, self._seconds_in_steps()
            for step in range(first + 1, last + 1):
                self.watchdog.step = step
                batch = self._next(batches, state)
                if check_every and step % check_every == 0:
                    state, metrics = chips.checked(
                        lambda s, batch=batch: train_step(s, batch, self.frozen), state, step
                    )
                else:
                    state, metrics = train_step(state, batch, self.frozen)
                self.watchdog.expect(metrics["loss"])

                ending = should_stop() or step == last
                evaluating = bool(self.corpus.eval) and (step % config.eval.every == 0 or step == last)
                logging = evaluating or step % config.log.every == 0 or step == last
                if not (logging or ending or saves.due(step)):
                    continue

                health = jax.device_get(state.health)
                seconds = (self._seconds_in_steps() - timed_at) / (step - timed_from)
                if logging:
                    self._log(step, metrics, seconds, self._evaluate(state) if evaluating else {})
                _check(health, step, last)
                if ending:
                    saves.save_for_good(step, state)
                    break
                saves.review(step, seconds)
                # While updates keep being skipped there is nothing new to save.
                if health.skipped <= 1 and (saver := saves.due(step)):
                    saves.save(saver, step, state)
                    saves.review(step, seconds)
                timed_from, timed_at = step, self._seconds_in_steps()
        return state

    def _next(self, batches: Iterator[Batch], state: TrainState) -> Batch:
        # A wait costs nothing while the devices still have work.
        with self.ledger.during("data", counts=lambda: is_ready(state.step)):
            return next(batches)

    def _seconds_in_steps(self) -> float:
        seconds = self.ledger.seconds()
        return seconds["steps"] + seconds["data"]

    def _evaluate(self, state: TrainState) -> dict[str, float]:
        with self.ledger.during("eval"):
            result = evaluate(self.program, state.params, self.frozen, self.corpus, self.watchdog.expect)
        sets = result.pop("sets")
        named = {"": result} | ({f"/{name}": one for name, one in sets.items()} if len(sets) > 1 else {})
        return {
            f"eval_{key}{name}": one[key] for name, one in named.items() for key in one if key != "tokens"
        }

    def _log(self, step: int, metrics: Metrics, seconds: float, evaluation: dict[str, float]) -> None:
        values = {name: value.tolist() for name, value in jax.device_get(metrics).items()}
        row = {"step": step} | values | speed_metrics(self.config, jax.devices(), step, seconds) | evaluation
        self.journal.metrics(row)
        say(progress_line(row, self.config.run.steps))


def _check(health: Health, step: int, last: int) -> None:
    if health.onset:
        raise Diverged(int(health.onset), finite=bool(health.skipped <= step - health.onset))
    if health.skipped and step == last:  # No later step will show whether the weights are at fault.
        raise Diverged(step - int(health.skipped) + 1, finite=False)
