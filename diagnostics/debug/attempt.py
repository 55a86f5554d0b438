"""What a run was doing at a step, as its folder tells. It needs no JAX."""

import contextlib
import math
from collections.abc import Iterator, Sequence

from ...checkpointing.info import CheckpointInfo, find_info, fixed_keys, load_info
from ...common.errors import InputError
from ...common.plugins import refuse_code_in
from ...configs import RunConfig
from ...configs.loading import config_from, read_tree, stored_config
from ...corpus import load_saved_tokenizer
from ...journal import Damaged, RunFolder
from ...journal.lines import NOT_FINITE, Row
from ...trainer.past import corpus_after


class Attempt:
    """Rollbacks and resumes do a step several times. This is the last time that it was not finite, if it ever was."""

    def __init__(
        self, run: str, step: int | None, overrides: Sequence[str] = (), latest: bool = False
    ) -> None:
        self.folder = folder = RunFolder(run)
        folder.require_run()
        self._stored, self._overrides = stored_config(read_tree(folder.config_path)), overrides
        events = folder.events()
        faults = {event["at"]: n for n, event in enumerate(events) if event["event"] == NOT_FINITE}
        self.step = step = step or _last_onset(folder, faults)
        end = len(events) if latest else faults.get(step, len(events))
        self._skips = events[end]["skip_batches"] if events[end:] else self._stored.data.skip_batches
        self._changes = [*_changes(events, end)]
        self.undone = any(
            each["event"] in ("start", "rollback") and each["step"] < step for each in events[end:]
        )
        """Whether the run has gone back behind it since."""
        starts = [event for event in events[:end] if event["event"] == "start"]
        self.setup: Row = starts[-1] if starts else {}
        """The devices and the mesh."""
        self.config = self.config_at(step)
        if fixed_keys(self.config) != fixed_keys(self._stored):
            raise InputError("The model, the task and the seed come with the run. Drop their overrides.")
        self._first_step = starts[0]["step"] if starts and self.config.run.branch_from else 0
        self._parent = next((each["path"] for each in events if each["event"] == "restore"), None)
        if step <= self._first_step:
            raise InputError(
                f"{folder.path} is a branch that begins after step {self._first_step}. "
                f"For step {step}, debug {self.config.run.branch_from}."
            )
        if step > self.config.run.steps:
            raise InputError(f"{folder.path} ends at step {self.config.run.steps}. Name a step up to that.")
        own = next((info for info in self.checkpoints() if info and info.folder is folder), None)
        self.corpus = corpus_after(self.config, load_saved_tokenizer(folder.path), own, resuming=True)

    def config_at(self, step: int) -> RunConfig:
        """Without what later starts have changed."""
        tree = self._stored.to_dict()
        for after, keys in reversed(self._changes):
            for key, (old, _) in keys.items() if step <= after else ():
                section, _, name = key.partition(".")
                if name and section != "model":
                    tree[section][name] = old
        tree["data"]["skip_batches"] = self._skips
        refuse_code_in(self.folder.path, tree)
        return config_from(tree, self._overrides) if self._overrides else stored_config(tree)

    def checkpoints(self) -> Iterator[CheckpointInfo | None]:
        """Those that lead to the step, nearest first. None stands for the initial weights."""
        for step in reversed(self.folder.checkpoint_steps()):
            with contextlib.suppress(Damaged):
                if step < self.step and self._leads_here(info := load_info(self.folder, step)):
                    yield info
        branch = self.config.run.branch_from
        yield find_info(self._parent or branch) if branch else None

    def logged_loss(self) -> float | None:
        rows = [] if self.undone else self.folder.metrics()
        return next((row["loss"] for row in rows if row["step"] == self.step), None)

    def _leads_here(self, info: CheckpointInfo) -> bool:
        then, saved = self.config_at(info.step), info.config
        same_batches = then.data.skipped_until(info.step) == saved.data.skipped_until(info.step)
        return same_batches and (
            bool(self._overrides) or not self.undone or then.optimizer == saved.optimizer
        )


def _last_onset(folder: RunFolder, faults: dict[int, int]) -> int:
    """The first of the latest steps in a row that were not finite."""
    if not faults:
        raise InputError(f"{folder.path} has recorded no step that was not finite. Name one with --step.")
    step = max(faults, key=faults.__getitem__)
    while step - 1 in faults:
        step -= 1
    return step


def _changes(events: list[Row], end: int) -> Iterator[tuple[float, dict[str, list[object]]]]:
    """Each with the step after which it holds. Going back behind a change does not undo it."""
    for n, event in enumerate(events):
        if event["event"] == "config_changed":
            returns = [each["step"] for each in events[n:end] if each["event"] in ("start", "rollback")]
            yield min([event["step"], *returns]) if n < end else math.inf, event["keys"]
