"""Restores, saves and rolls back one run. Every host makes the same calls, and gets the same answers."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from jax.profiler import TraceAnnotation
from jaxtyping import Array, Int

from ..common.errors import Diverged, InputError, RunError
from ..configs.data import Ranges
from ..configs.schema import RunConfig
from ..corpus.sources import Corpus
from ..journal.folder import Damaged, RunFolder
from ..journal.goodput import GoodputTracker
from ..journal.writer import Journal
from ..models.sharded import ShardedModel
from ..models.trees import Params, by_name
from ..planner.totals import seconds_between_failures
from ..runtime import hosts
from ..runtime.annotations import PAUSE
from ..runtime.console import say
from ..sharding.placement import shardings, stored_shapes, to_live, to_stored
from .anomalies import Anomaly, SilentDataCorruption
from .arrays import read_checked
from .checksums import Checksummer
from .frozen import read_frozen, store_frozen
from .info import CheckpointInfo, candidate_steps, find_info, fixed_keys, load_info, none_is_intact, past_data
from .tiers import KEPT_FOR, DurableTier, LocalTier, from_host
from .writer import AsyncWriter, SaveFailed, SaveSchedule

_RECENT_STEPS = 1000


class State(Protocol):
    @property
    def step(self) -> Int[Array, ""]: ...

    @property
    def suspect(self) -> bool:
        """Whether a rollback to an earlier state may be coming."""
        ...

    def expecting_a_jump(self) -> Self:
        """For when the loss has a reason to change at once."""
        ...


class StateSource[S: State](Protocol):
    """What the manager needs of the training step."""

    model: ShardedModel
    placements: Any
    frozen_placements: Any

    def initial_state(self) -> S: ...

    def initial_frozen(self) -> Params: ...


class CheckpointManager[S: State]:
    def __init__(
        self,
        config: RunConfig,
        corpus: Corpus,
        folder: RunFolder,
        source: StateSource[S],
        journal: Journal,
        goodput: GoodputTracker,
        fence: Callable[[], None],
        provenance: dict[str, str],
        checksummer: Checksummer | None = None,
    ) -> None:
        """`config` is stored as it is, but for the skips. `fence` returns only if the folder is still this job's."""
        self._stored_config, self._corpus, self._folder, self._source = config, corpus, folder, source
        self._journal, self._goodput, self._fence = journal, goodput, fence
        self._provenance, self._place = provenance, str(folder.path)
        self._layout, self._settings = source.model.layout, config.checkpoint
        self._writers: list[AsyncWriter] = []  # The durable one first.
        self.checksummer = checksummer or Checksummer(self._layout)

    @property
    def skipped_batches(self) -> Ranges:
        return self._stored_config.data.skip_batches

    def restore_latest(self) -> tuple[S, str | None]:
        """The newest intact state, and where it was. A new run gets its initial one."""
        steps = hosts.from_leader(candidate_steps(self._folder) if hosts.is_leader() else [])
        state, path = self._from_local_tier(max(steps, default=0)) or self._first_intact(steps)
        if hosts.is_leader():
            for aside in self._folder.clear_unfinished_checkpoints():
                say(f"Moved an unfinished checkpoint to {aside}.")
        self._continue_from(int(state.step))
        return state, path

    def restore_frozen(self, origin: CheckpointInfo | None) -> Params:
        """A run that begins, or branches, stores its own copy."""
        if not (placements := self._source.frozen_placements):
            return {}
        weights = (
            read_frozen(origin.folder, placements, self._layout) if origin else self._source.initial_frozen()
        )
        if not origin or origin.folder.path != self._folder.path:
            store_frozen(self._folder, weights, self._source.model)
        return to_live(placements, weights)

    def due(self, step: int) -> AsyncWriter | None:
        if self._settings.keep_every and step % self._settings.keep_every == 0:
            return self._writers[0]
        return next((writer for writer in self._writers if step >= writer.schedule.next_step), None)

    @property
    def scheduled(self) -> bool:
        """A save by the clock has no step until one has been timed."""
        return all(math.isfinite(writer.schedule.next_step) for writer in self._writers)

    def maybe_save(self, step: int, state: S, step_seconds: float, changed: bool) -> None:
        """Starts a save if one is due and the weights have `changed`. It ends in the background."""
        self.reschedule(step, step_seconds)
        if changed and (writer := self.due(step)):
            with TraceAnnotation(PAUSE):
                self._save(writer, step, state)
            self.reschedule(step, step_seconds)

    def save_and_wait(self, step: int, state: S) -> None:
        """Returns only once that step is in the run folder."""
        durable = self._writers[0]
        with self._goodput.during("save"):
            for writer in self._writers[:]:
                self._settle(writer)
            while durable.saved_step != step:
                time.sleep(max(durable.schedule.retry_at - time.monotonic(), 0))
                self._save(durable, step, state)
                self._settle(durable)
        # The tier that has written them, as a new one would look under the folder's name of today.
        for tier in (self._local_tier(), *(writer.tier for writer in self._writers)):
            if isinstance(tier, LocalTier):
                tier.clear()

    def drain(self) -> SilentDataCorruption | None:
        """Waits for the saves in flight, and returns any corruption that they have found."""
        found = None
        with self._goodput.during("save"):
            for writer in self._writers[:]:
                try:
                    self._settle(writer)
                except SilentDataCorruption as corruption:
                    found = corruption.with_traceback(None)
        return found

    def roll_back(self, anomaly: Anomaly, cause: str) -> S:
        """Restores the best checkpoint from before it, and moves later ones aside. Call `drain` first."""
        recovery, data = self._stored_config.recovery, self._stored_config.data
        self._find_folder()
        recent, kept = hosts.from_leader(
            self._rollbacks_and_kept(anomaly.step) if hosts.is_leader() else (0, [])
        )
        if recent >= recovery.max_rollbacks:
            raise (RunError if isinstance(anomaly, SilentDataCorruption) else Diverged)(
                f"{cause} Giving up after {recent} rollbacks (recovery.max_rollbacks). "
                f"{anomaly.advice}; the run resumes from its last checkpoint."
            )
        state, _ = self._first_intact(anomaly.targets(kept, recovery.patience))
        step = int(state.step)
        steps = anomaly.steps_to_skip(step, recovery.patience)
        skips = (data.batches_of(*steps),) if steps else ()
        self._stored_config = self._stored_config.model_copy(update={"data": data.skipping(skips)})
        skipping = "".join(f", and leaving out batches {first} to {last}" for first, last in skips)
        say(f"{cause} Going back to step {step}{skipping}.")

        # In this order, a kill at any point leaves a run that meets the anomaly again, or is past it.
        self._journal.event("rollback", step=step, at=anomaly.step, cause=cause, skip_batches=skips)
        self._journal.flush()
        if hosts.is_leader():
            for later in reversed(self._folder.checkpoint_steps()):
                if later > step:
                    aside = self._folder.set_checkpoint_aside(later, "rolled-back")
                    say(f"Moved the checkpoint of step {later} to {aside}.")
            self._folder.write_config(self._stored_config.to_yaml())
        self._continue_from(step)
        hosts.barrier("rolled back")
        return state

    def close(self, wait: bool = True) -> None:
        for writer in self._writers:
            writer.close(wait)

    def _continue_from(self, step: int) -> None:
        self._journal.rewind(step)
        self.close()
        wall = sum(self._goodput.seconds().values())
        failures = seconds_between_failures(self._layout.mesh.size, self._goodput.restarts, wall)
        tiers = (
            (DurableTier(self._settings, self._folder), self._settings.every),
            (self._local_tier(), self._settings.local_every),
        )
        self._writers = [
            AsyncWriter(tier, SaveSchedule(every, step, failures), self._journal)
            for tier, every in tiers
            if tier
        ]

    def _standing_in(self, writer: AsyncWriter) -> dict[str, str]:
        """A failed save is tried again at a later step, which then stays for good if the first was to."""
        every = self._settings.keep_every
        owed = [step for step in writer.failed_steps if every and step % every == 0]
        if not (owed and writer.tier.durable):
            return {}
        say(f"This checkpoint will stay for good, in place of that of step {owed[0]}.")
        return {KEPT_FOR: str(owed[0])}

    def _find_folder(self) -> str:
        """Where the leader's lock has followed it to, if someone has moved it."""
        with contextlib.suppress(Exception):  # Failing storage is for the save to report.
            self._fence()
        if (place := hosts.from_leader(str(self._folder.path))) != self._place:
            say(f"The run folder has moved. Going on in {place}; resume with {place}/config.yaml.")
        if not hosts.is_leader():
            self._folder.follow(place)
        self._place = place
        return place

    def _require_folder_at(self, place: str) -> None:
        self._fence()
        if str(self._folder.path) != place:
            raise RunError("the run folder was moved during the save")
        if not self._folder.holds_run():
            raise RunError("the run folder has been deleted, or moved to another disk")

    def _local_tier(self) -> LocalTier | None:
        root = self._settings.local_dir
        return LocalTier(root, self._folder, self._layout.sizes) if root else None

    def _past_data(self, step: int) -> dict[str, Any]:
        return past_data(self._stored_config.data, self._corpus, step)

    def _save(self, writer: AsyncWriter, step: int, state: S) -> None:
        with self._goodput.during("save"):
            self._settle(writer)
            if writer not in self._writers:
                return
            fence = functools.partial(self._require_folder_at, self._find_folder())
            useful_seconds = round(self._goodput.seconds()["steps"], 3)
            info = CheckpointInfo(
                self._folder,
                step,
                self._stored_config,
                self._past_data(step),
                {},
                useful_seconds,
                self._provenance | self._standing_in(writer),
            )
            stored = to_stored(self._source.placements, state)
            writer.save(info, stored, self.checksummer(stored), fence, prune=not state.suspect)
            for faster in self._writers[1:]:
                faster.schedule.restart(step)
            # Or the watchdog of a quicker host would count this against its next step.
            hosts.barrier("copied")

    def reschedule(self, step: int, step_seconds: float) -> None:
        """Hears how the saves in flight have ended, and plans the next ones by the leader's clock."""
        writers = self._writers[:]
        for writer, finished in zip(writers, hosts.from_leader([w.finished() for w in writers]), strict=True):
            if finished:
                self._settle(writer)
        proposed = hosts.from_leader(
            [writer.schedule.propose(step, step_seconds) for writer in self._writers]
        )
        for writer, next_step in zip(self._writers, proposed, strict=True):
            writer.schedule.next_step = next_step

    def _settle(self, writer: AsyncWriter) -> None:
        try:
            writer.settle()
        except SaveFailed as error:
            if writer.tier.durable:
                raise
            say(f"{error} The run goes on without checkpoint.local_dir.")
            self._writers.remove(writer)
            writer.close()
        self._folder.require_ours()

    def _rollbacks_and_kept(self, step: int) -> tuple[int, list[int]]:
        self._journal.flush()
        rollbacks = [event for event in self._folder.events() if event["event"] == "rollback"]
        kept = self._folder.checkpoint_steps()
        # Until retention has deleted one, the run's beginning is as near as any checkpoint.
        if all(save["step"] in kept for save in self._folder.standing_saves()):
            kept = [0, *kept]
        return sum(event["at"] > step - _RECENT_STEPS for event in rollbacks), kept

    def _first_intact(self, steps: list[int]) -> tuple[S, str | None]:
        """Step 0 stands for the run's beginning. Nothing is set aside until something else has proved intact."""
        damage = {}
        for step in steps or [0]:
            if step == 0:
                branch = self._stored_config.run.branch_from
                self._goodput.rewind(0)
                return self._restore(find_info(branch)) if branch else (self._source.initial_state(), None)
            try:
                restored = self._restore(info := load_info(self._folder, step))
            except Damaged as error:
                damage[step] = error.cause
                continue
            self._goodput.rewind(info.useful_seconds)
            if hosts.is_leader():
                for bad, cause in damage.items():
                    aside = self._folder.set_checkpoint_aside(bad, "damaged")
                    self._journal.event("damaged_checkpoint", checkpoint=bad, cause=cause, path=aside)
                    moved = f" Moved it to {aside}." if aside else ""
                    say(f"The checkpoint of step {bad} is damaged: {cause}.{moved}")
            return restored
        raise none_is_intact(self._folder, damage)

    def _restore(self, info: CheckpointInfo) -> tuple[S, str]:
        placements, config = self._source.placements, self._stored_config
        like = stored_shapes(placements)
        # An average that has been turned on is not there to read, and one that has been turned off stays unread.
        wanted = like if info.config.optimizer.ema else dataclasses.replace(like, ema=None)
        saved = {name for name in info.checksums if like.ema or not name.startswith("ema/")}
        if odd := sorted(by_name(wanted).keys() ^ saved):
            raise InputError(
                f"Cannot go on from {info.path}: only {'it' if odd[0] in info.checksums else 'this run'} has {odd[0]}. "
                "If your own model or optimiser has changed, undo that, or start a new run with another run.dir."
            )
        stored: Any = read_checked(info.path, info.checksums, wanted, self.checksummer)
        if like.ema and not wanted.ema:
            copy = self._layout.jit(lambda x: jax.tree.map(jnp.copy, x), out_shardings=shardings(like.ema))
            stored = dataclasses.replace(stored, ema=copy(stored.params))
        state: S = to_live(placements, stored)
        same_data = self._past_data(info.step) == info.past_data
        same_updates = config.optimizer == info.config.optimizer.model_copy(
            update={"ema": config.optimizer.ema}
        )
        unchanged = same_data and same_updates and fixed_keys(config) == fixed_keys(info.config)
        return state if unchanged else state.expecting_a_jump(), str(info.path)

    def _from_local_tier(self, durable_step: int) -> tuple[S, str] | None:
        if not (local := self._local_tier()):
            return None
        saves = hosts.from_leader(self._folder.standing_saves(local.event)[-2:] if hosts.is_leader() else [])
        for save in reversed(saves):
            step, placements = save["step"], self._source.placements
            same_run = save["signature"] == local.signature(self._stored_config, self._past_data(step), step)
            if same_run and durable_step < step < self._stored_config.run.steps:
                shards = local.read(step, save["attempt"])
                if not hosts.first(not shards) and shards:
                    self._goodput.rewind(save["useful_seconds"])
                    state = to_live(placements, from_host(shards, stored_shapes(placements)))
                    return state, str(local.path(step, save["attempt"]))
        return None
