"""The training loop. The host stays one step ahead of the devices."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.profiler import TraceAnnotation

from ..checkpointing.anomalies import Anomaly, LossSpike, SilentDataCorruption
from ..checkpointing.checksums import Checksummer
from ..checkpointing.manager import CheckpointManager
from ..common.errors import Diverged
from ..configs.data import Stretch
from ..configs.hub.init_from import KEY
from ..configs.sweeps.grid import program_keys
from ..corpus.cache import CacheLost
from ..inference.harness import BenchmarkFailed, Benchmarks
from ..inference.model import Model
from ..inference.served import ServedModel
from ..journal.faults import without_secrets
from ..journal.goodput import GoodputTracker
from ..journal.lines import Row
from ..journal.lock import RunLock
from ..journal.writer import Journal, NoJournal
from ..models.sharded import ShardedModel
from ..models.trees import Params
from ..runtime import hosts
from ..runtime.annotations import DATA, PAUSE
from ..runtime.compile_cache import compiling_in_background, use_compile_cache
from ..runtime.console import say
from ..runtime.signals import Interrupts
from ..sharding.placement import shardings, stored_shapes, to_stored
from .data.loader import Read, TrainBatches
from .evaluate import as_metrics, benchmark_metrics, evaluate
from .loss_stats import LossStats
from .memory import explaining_shortage, release_freed_memory
from .monitor.banner import introduce
from .monitor.gauges import StepTimer, usd_per_hour
from .monitor.logger import MetricsLogger
from .monitor.profiler import Profiler
from .objective import rows_in
from .plan import RunPlan
from .record import code_digests, record_start
from .recovery.corruption import CorruptionCheck, blaming
from .recovery.nonfinite import FiniteCheck
from .recovery.watchdog import Watchdog, is_ready
from .rollouts.rewards import RewardFailed
from .rollouts.source import Rollouts, make_batch_source
from .state import TrainState
from .step import Metrics, TrainStep
from .tasks import Batch


class Shared:
    """What the runs of a sweep hand on to each other."""

    def __init__(self) -> None:
        self.interrupts = Interrupts()
        self._programs: tuple[TrainStep, Checksummer] | None = None

    def programs_for(self, model: ShardedModel) -> tuple[TrainStep, Checksummer]:
        """Those of the run before, if only its rates differ."""
        if not self._programs or program_keys(self._programs[0].config) != program_keys(model.config):
            self._programs = TrainStep(model), Checksummer(model.layout)
            return self._programs
        step, checksummer = self._programs
        return step.with_rates_of(model.config), checksummer


class Trainer:
    def __init__(
        self,
        plan: RunPlan,
        services: contextlib.ExitStack,
        lock: RunLock | None,
        began: float,
        callback: Callable[[Row], object] | None,
        shared: Shared | None = None,
    ) -> None:
        """Restores the run and compiles its step. `services` closes what starts here. Only the leader has a lock."""
        self.folder, self.corpus = plan.folder, plan.corpus
        benchmarks = Benchmarks(plan.config, self.corpus.tokenizer) if plan.config.eval.tasks else None
        use_compile_cache(self.folder)
        shared, model = shared or Shared(), ShardedModel.on(plan.config, jax.devices())
        self.train_step, checksummer = shared.programs_for(model)
        self.config = config = model.config
        self._benchmarks = benchmarks and (benchmarks, Model(ServedModel(model), {}, self.corpus.tokenizer))

        start = services.enter_context
        self.goodput = goodput = GoodputTracker(began, usd_per_hour(config, jax.devices()))
        self.journal = journal = start(self._open_journal(plan))
        self.watchdog = start(Watchdog(config.recovery.hang_seconds, goodput, self.folder, journal))
        start(explaining_shortage(self.train_step))
        fence = lock.check if lock else lambda: None
        provenance = code_digests(config) | ({KEY: plan.source_digest} if plan.source_digest else {})
        recorded = provenance | plan.length.provenance
        self.checkpoints = CheckpointManager(
            plan.config,
            self.corpus,
            self.folder,
            self.train_step,
            journal,
            goodput,
            fence,
            recorded,
            checksummer,
        )
        services.callback(lambda: self.checkpoints.close(wait=not self.watchdog.hung))
        self.state, self.frozen, self.programs = self._restore_and_compile(plan, provenance)

        self.interrupts = shared.interrupts
        self.logger = start(MetricsLogger(plan, journal, goodput, callback, self.interrupts.request_stop))
        start(self.interrupts)
        self.profiler = start(Profiler(model, self.programs, self.folder, journal))
        self.corruption = CorruptionCheck(
            self.train_step.state_shapes, self.checkpoints.checksummer, journal, goodput
        )
        self.finiteness = FiniteCheck(self.train_step.objective, self.folder, journal, goodput)
        self.timer, self._last_loss = StepTimer(goodput), None
        # On any host, as all must take the same turns.
        self._has_callback = hosts.first(callback is not None)
        self.batch_source = make_batch_source(self.train_step.objective, self.corpus.tokenizer)
        if isinstance(rollouts := self.batch_source, Rollouts):
            rollouts.on_progress, rollouts.waiting = self.watchdog.progress, self.watchdog.paused
            rollouts.on_samples = self.logger.note_samples
        self._go_on_from_state()
        services.callback(lambda: self.batches.close())
        start(goodput.during("steps"))

    def train(self) -> TrainState:
        """Until the last step or a request to stop. Returns the state, in its stored form, once that is saved."""
        while self.step < self.config.run.steps:
            self.step += 1
            try:
                metrics = self._run_resized_step() if self.step - 1 in self._resizes else self._run_step()
                if not self._after_step(metrics):
                    break
            except (LossSpike, SilentDataCorruption) as anomaly:
                self._roll_back(anomaly.with_traceback(None))  # Its frames hold the state, and so its memory.
            except Diverged as error:
                raise Diverged(f"{error} {self.finiteness.first_weight(self.state.params)}") from None
            except CacheLost as lost:
                if hosts.several() or int(self.state.step) == self._first_step:
                    raise  # Other hosts would be waiting in the next step.
                self._save_before_failing(lost)
            except RewardFailed as failure:
                self._save_before_failing(failure)
        return to_stored(self.train_step.placements, self.state, consume=True)

    def compiled(self, state: TrainState, batch: Batch, *rest: Any) -> tuple[TrainState, Metrics]:
        return self.programs[rows_in(batch)](state, batch, *rest)

    def _run_resized_step(self) -> Metrics:
        """The first with another batch size may be far slower than the watchdog has come to expect."""
        with self.watchdog.paused():
            return jax.block_until_ready(self._run_step())

    def _run_step(self) -> Metrics:
        self.folder.require_ours()
        self.watchdog.step = self.step
        with self.profiler.step(self.step, self.state.step):
            # A wait for data costs nothing while the devices still have work.
            waiting = self.goodput.during("data", counts=lambda: is_ready(self.state.step))
            if self.config.task.on_policy:  # Sampling is the devices' work, and no wait.
                batch = next(self.batches)
            else:
                with waiting, TraceAnnotation(DATA):
                    batch = next(self.batches)
            rest = batch, self.frozen, self.train_step.rates(self.state.step)
            if self._is_checked(self.step):
                self.state, metrics = self.corruption.replayed(
                    lambda state: self.compiled(state, *rest), self.state, self.step
                )
            else:
                self.state, metrics = self.compiled(self.state, *rest)
        self.watchdog.expect(metrics["loss"])
        # With one step queued the devices never idle, and a request to stop waits for no more than two.
        jax.block_until_ready(self._last_loss)
        self._last_loss = metrics["loss"]
        self._inspect()
        self._log_late()
        self._uninspected = self.step, batch, metrics
        return metrics

    def _inspect(self) -> None:
        """Each step once, when it has ended."""
        if self._uninspected:
            (step, batch, metrics), self._uninspected = self._uninspected, None
            self.logger.note_metrics(metrics)
            self.finiteness.check(step, metrics, self.state.params, batch, self.frozen)

    def _after_step(self, metrics: Metrics) -> bool:
        """Logs, evaluates and saves, as far as they are due. Returns whether to go on."""
        config, step, last = self.config, self.step, self.config.run.steps
        stopping = self.interrupts.should_stop() or step == last
        evaluating = bool(self.corpus.eval or self._benchmarks) and (
            step % config.eval.every == 0 or step == last
        )
        logging = evaluating or step % config.log.every == 0 or step == last
        # Steps of unlike sizes are timed apart.
        if not (stopping or evaluating or step in self._resizes or self.checkpoints.due(step)):
            if not logging:
                return True
            # A callback may stop the run at this very step, and a check would be timed as part of it.
            if self.checkpoints.scheduled and not (self._has_callback or self._is_checked(step + 1)):
                self._unlogged = step, metrics, _copy(self.state.health)  # The next step consumes the state.
                return True

        loss_stats = jax.device_get(self.state.health)  # The devices run dry here.
        self._inspect()
        step_seconds, data_seconds = self.timer.read(step)
        if logging or self.logger.unlogged:  # A resume from this step would lose a task's sums.
            values = self.train_step.logged(step, metrics) | (self._evaluate() if evaluating else {})
            self.logger.log(step, values, step_seconds, data_seconds)
        loss_stats.check(step, last)
        if stopping or self.interrupts.should_stop():
            self.profiler.stop()
            self.checkpoints.save_and_wait(step, self.state)
            return False
        changed = bool(loss_stats.skipped <= 1)  # While updates keep being skipped, nothing is new.
        self.checkpoints.maybe_save(step, self.state, step_seconds, changed)
        self.timer.restart(step)
        return True

    def _log_late(self) -> None:
        """The line of the step before, while the devices are busy with this one."""
        if not self._unlogged:
            return
        (step, metrics, loss_stats), self._unlogged = self._unlogged, None
        values = self.train_step.logged(step, metrics)
        step_seconds, data_seconds = self.timer.read(step)
        self.timer.restart(step)
        self.logger.log(step, values, step_seconds, data_seconds)
        jax.device_get(loss_stats).check(step, self.config.run.steps)
        self.checkpoints.reschedule(step, step_seconds)

    def _is_checked(self, step: int) -> bool:
        return bool((every := self.config.recovery.check_every) and step % every == 0)

    def _save_before_failing(self, failure: CacheLost | RewardFailed) -> NoReturn:
        done = int(self.state.step)
        self._inspect()
        with contextlib.suppress(LossSpike):  # It is in the state, so the next start meets it.
            self._log_late()
        self.checkpoints.save_and_wait(done, self.state)
        raise type(failure)(f"{failure} Step {done} is saved.")

    def _evaluate(self) -> dict[str, float]:
        with self.goodput.during("eval"), TraceAnnotation(PAUSE):
            objective, weights, found = self.train_step.objective, (self.state.params, self.frozen), {}
            if self.corpus.eval:
                result = evaluate(objective, *weights, self.corpus, self.watchdog.expect, self.batch_source)
                found |= as_metrics(result)
            if self.corpus.eval and self.state.ema:
                # Laid out as the weights are, it needs no program of its own.
                average = jax.device_put(self.state.ema, shardings(self.state.params)), self.frozen
                result = evaluate(objective, *average, self.corpus, self.watchdog.expect, self.batch_source)
                found["eval_ema_loss"] = result["loss"]
            try:
                if self._benchmarks:
                    found |= benchmark_metrics(*self._benchmarks, *weights, self.watchdog.progress)
            except BenchmarkFailed as failure:  # Such as a perplexity that overflows early in a run.
                cause = without_secrets(str(failure))
                self.journal.event("benchmark_failed", step=self.step, error=cause)
                say(f"{cause.rstrip('.')}. Training goes on.")
            return found

    def _roll_back(self, anomaly: Anomaly) -> None:
        with self.goodput.during("startup"):
            self.profiler.stop()
            self.batches.close()
            anomaly = self.checkpoints.drain() or anomaly
            del self.state  # The devices may have no room for two.
            if isinstance(anomaly, LossSpike):
                anomaly = self.finiteness.explained(anomaly)
                self.state = self.checkpoints.roll_back(anomaly, str(anomaly))
            else:
                with blaming(anomaly, self.train_step.model.layout.mesh, self.journal) as cause:
                    self.state = self.checkpoints.roll_back(anomaly, cause)
            self._go_on_from_state()

    def _go_on_from_state(self) -> None:
        self.step = self._first_step = self.corruption.trusted = int(self.state.step)
        self._unlogged: tuple[int, Metrics, LossStats] | None = None
        remaining = self.config.data.stretches(self.step, self.config.run.steps)
        self._resizes = {each.start for each in remaining[1:]}
        stored = TrainBatches(self.train_step.objective.task, self.corpus, self.checkpoints.skipped_batches)
        self.batches = self._batches(stored.read, remaining)
        self._uninspected: tuple[int, Batch, Metrics] | None = None
        self.finiteness.rewind(self.checkpoints.skipped_batches)
        self.logger.rewind(self.step)
        self.timer.restart(self.step)

    def _batches(self, read: Read, stretches: list[Stretch]) -> Generator[Batch]:
        for start, stop, rows, _ in stretches:
            like = self.train_step.objective.shapes_of(rows)
            yield from self.batch_source.batches(
                read, range(start, stop), lambda: (self.state.params, self.frozen), True, like
            )

    def _restore_and_compile(
        self, plan: RunPlan, provenance: dict[str, str]
    ) -> tuple[TrainState, Params, dict[int, jax.stages.Compiled]]:
        """A step for each batch size, earlier ones too, as a rollback may need them."""
        checksummer, stored = self.checkpoints.checksummer, stored_shapes(self.train_step.placements)
        with compiling_in_background() as compile:
            if plan.origin:  # A restore needs the checksums first, and a new run the step.
                checksummer.compile_ahead(stored, compile)
            compiling = {
                rows: compile(self.train_step.jitted, *self.train_step.arguments_of(rows))
                for rows in self.config.data.sizes_until(self.config.run.steps)
            }
            checksummer.compile_ahead(stored, compile)

        about = introduce(plan, self.train_step.model)
        state, path = self.checkpoints.restore_latest()
        self.journal.event("start", step=(step := int(state.step)), **about)
        if path:
            self.journal.event("restore", step=step, path=path)
            hint = f" The run is finished; raise {self.config.run.key} to extend it."
            say(f"Restored {path}.{hint if step == self.config.run.steps else ''}")
        if hosts.is_leader():
            record_start(self.folder, plan.config, plan.origin, provenance, step, self.journal)
        frozen = self.checkpoints.restore_frozen(plan.origin)

        with self.goodput.during("compile"):
            programs = {}
            for rows, program in compiling.items():
                programs[rows] = program.result()
                self.watchdog.progress()
            release_freed_memory()
            hosts.barrier("compiled")
        return state, frozen, programs

    @contextlib.contextmanager
    def _open_journal(self, plan: RunPlan) -> Iterator[Journal]:
        """Records how the attempt ends."""
        if not hosts.is_leader():
            yield NoJournal()
            return
        if not self.folder.checkpoint_steps():  # Otherwise the record stays until the state is restored.
            self.folder.write_versions()
            self.corpus.tokenizer.save(self.folder.path)
            self.folder.write_config(plan.config.to_yaml())
        with Journal(self.folder, rollouts=plan.config.task.on_policy) as journal:
            self.goodput.carry_on(self.folder)
            finished = False
            try:
                yield journal
                finished = self.step == self.config.run.steps
                journal.event("end" if finished else "stop", step=self.step)
            except Exception as error:
                journal.event("fault", kind=type(error).__name__, error=without_secrets(str(error))[:1000])
                raise
            finally:
                self.goodput.store(self.folder, finished)


@jax.jit
def _copy(loss_stats: LossStats) -> LossStats:
    return jax.tree.map(jnp.copy, loss_stats)
