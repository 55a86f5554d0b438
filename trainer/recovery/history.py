"""The states that a run can go on from: at its start, and after a setback."""

import dataclasses
import math

from ...configs import RunError
from ...journal import Damaged, Journal
from ...journal.ledger import Ledger
from ...models.blueprint import Params
from .. import hosts
from ..checkpoint.frozen import read_frozen, store_frozen
from ..checkpoint.record import Saved, find_saved, load_saved, past_data
from ..checkpoint.shards import from_host
from ..checkpoint.tiers import Local
from ..program import Program
from ..progress import say
from ..start import Start, candidate_steps, local_signature, none_is_sound
from ..state import TrainState
from ..weights import imported
from .setbacks import Diverged, Miscomputed

_RECENT_STEPS = 1000


class History:
    def __init__(self, start: Start, program: Program, journal: Journal, ledger: Ledger) -> None:
        self.start, self._folder = start, start.folder
        self._program, self._journal, self._ledger = program, journal, ledger

    def newest(self) -> tuple[TrainState, str | None]:
        """The newest sound state, and where it was."""
        steps = hosts.from_leader(candidate_steps(self._folder) if hosts.is_leader() else [])
        state, source = self._from_hosts(max(steps, default=0)) or self._first_sound(steps)
        if hosts.is_leader():
            for path in self._folder.clear_unfinished_checkpoints():
                say(f"Moved an unfinished checkpoint to {path}.")
        self._journal.rewind(int(state.step))
        return state, source

    def frozen(self) -> Params:
        """In their live form. A run that begins, or branches, stores its own copy."""
        program, origin = self._program, self.start.origin
        if not program.frozen:
            return {}
        if origin:
            weights = read_frozen(origin.folder, program)
        else:
            weights = program.first_frozen(imported(program, program.frozen_places))
        if not origin or origin.folder.path != self._folder.path:
            store_frozen(self._folder, program, weights)
        return program.forms.to_live(program.frozen_places, weights)

    def go_back(self, setback: Diverged | Miscomputed, account: str) -> TrainState:
        """Afterwards `start` has the config with any new skips."""
        config = self.start.config
        recent, kept = hosts.from_leader(
            self._recent_and_kept(setback.step) if hosts.is_leader() else (0, [])
        )
        if recent >= config.recovery.max_rollbacks:
            advice = "Lower optimizer.lr or check the data" if isinstance(setback, Diverged) else "Replace it"
            raise RunError(
                f"{account} Giving up after {recent} rollbacks (recovery.max_rollbacks). "
                f"{advice}; the run resumes from its last checkpoint."
            )
        state, _ = self._first_sound(self._targets(setback, kept))
        step, skips = int(state.step), ()
        if isinstance(setback, Diverged):
            # The update that did the harm comes before the loss that shows it.
            patience = config.recovery.patience
            first, last = max(setback.step - patience, step + 1), setback.step + patience - 1
            skips = ((config.data.batch_at(first), config.data.batch_at(last)),)
            config = config.model_copy(update={"data": config.data.skipping(skips)})
            self.start = dataclasses.replace(self.start, config=config)
        skipping = "".join(f", and leaving out batches {first} to {last}" for first, last in skips)
        say(f"{account} Going back to step {step}{skipping}.")

        # In this order, a kill at any point leaves a run that meets the setback again, or is past it.
        self._journal.event("rollback", step=step, at=setback.step, cause=account, skip_batches=skips)
        self._journal.flush()
        if hosts.is_leader():
            for later in reversed(self._folder.checkpoint_steps()):
                if later > step:
                    self._folder.delete_checkpoint(later)
            self._folder.write_config(config.to_yaml())
        self._journal.rewind(step)
        hosts.barrier("rolled back")
        return state

    def _recent_and_kept(self, step: int) -> tuple[int, list[int]]:
        self._journal.flush()
        rollbacks = [event for event in self._folder.events() if event["event"] == "rollback"]
        kept = self._folder.checkpoint_steps()
        # Until retention has deleted one, the run's beginning is as near as any checkpoint.
        beginning = all(save["step"] in kept for save in self._folder.standing_saves())
        return sum(event["at"] > step - _RECENT_STEPS for event in rollbacks), [0] * beginning + kept

    def _targets(self, setback: Diverged | Miscomputed, kept: list[int]) -> list[int]:
        """The newest of the checkpoints that are surely from before the trouble, then the oldest of the rest."""
        if isinstance(setback, Diverged):
            sure = setback.step - 1 - self.start.config.recovery.patience * setback.finite
            kept = [step for step in kept if 0 < step < setback.step]
        else:
            sure = math.inf if setback.trusted is None else setback.trusted
        return sorted(kept, key=lambda step: -step if step <= sure else step)

    def _first_sound(self, steps: list[int]) -> tuple[TrainState, str | None]:
        """Step 0 stands for the run's beginning. Nothing is set aside until something else has proved sound."""
        damage = {}
        for step in steps or [0]:
            if step == 0:
                branch = self.start.config.run.branch_from
                self._ledger.rewind(0)
                return self._restore(find_saved(branch)) if branch else (self._beginning(), None)
            try:
                restored = self._restore(saved := load_saved(self._folder, step))
            except Damaged as error:
                damage[step] = error.cause
                continue
            self._ledger.rewind(saved.useful_seconds)
            for bad, cause in damage.items() if hosts.is_leader() else ():
                aside = self._folder.set_checkpoint_aside(bad, "damaged")
                self._journal.event("damaged_checkpoint", checkpoint=bad, cause=cause, path=aside)
                say(
                    f"The checkpoint of step {bad} is damaged: {cause}."
                    + f" Moved it to {aside}." * bool(aside)
                )
            return restored
        raise none_is_sound(self._folder, damage)

    def _beginning(self) -> TrainState:
        return self._program.initialise(imported(self._program, self._program.places.params))

    def _restore(self, saved: Saved) -> tuple[TrainState, str]:
        state, start = self._program.restore(saved), self.start
        same_data = past_data(start.config.data, start.corpus, saved.step) == saved.past_data
        if not same_data or start.config.optimizer != saved.config.optimizer:
            seen = state.health.seen * 0  # The loss has a reason to jump.
            state = dataclasses.replace(state, health=state.health._replace(seen=seen))
        return state, str(saved.path)

    def _from_hosts(self, durable_step: int) -> tuple[TrainState, str] | None:
        config, program = self.start.config, self._program
        if not config.checkpoint.local_dir:
            return None
        saves = hosts.from_leader(self._folder.standing_saves("local_save")[-2:] if hosts.is_leader() else [])
        local = Local(config.checkpoint.local_dir, self._folder)
        for save in reversed(saves):
            step = save["step"]
            ours = save["signature"] == local_signature(self.start, program.layout.sizes, step)
            if ours and durable_step < step < config.run.steps:
                shards = local.read(step, save["attempt"])
                if all(hosts.gather(bool(shards))) and shards:
                    self._ledger.rewind(save["useful_seconds"])
                    state = program.to_live(from_host(shards, program.stored))
                    return state, str(local.path(step, save["attempt"]))
        return None
