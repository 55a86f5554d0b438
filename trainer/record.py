"""Keeps the run folder's record true: which weights the run began with, with which code, and what changed when."""

import contextlib
from typing import Any

from ..checkpointing.info import CheckpointInfo, find_info
from ..common.errors import InputError
from ..common.plugins import code_digest, is_plugin_name
from ..configs.hub.init_from import KEY, run_behind
from ..configs.hub.source_files import files_digest
from ..configs.run import LENGTHS
from ..configs.schema import RunConfig
from ..inference.exporting.lineage import checkpoint_digest
from ..journal.folder import RunFolder
from ..journal.writer import Journal
from ..runtime.console import say

_MOST_SHOWN = 200
_NO_NEWS = ("mesh.", "run.dir", "run.branch_from", "data.before_branch")


def source_digest(config: RunConfig, origin: CheckpointInfo | None) -> str | None:
    """Of `model.init_from`, which a resume may name in another place, but not replace."""
    now, then = config.model.init_from, origin and origin.config.model.init_from
    if not origin:
        return now and _weights_digest(now)
    known = origin.provenance.get(KEY)
    # A branch may name its parent as the source too, for the shape that comes with that.
    if not now or now == then or run_behind(now) == origin.folder.path:
        return known
    if then and not known:
        with contextlib.suppress(InputError):  # With the first source gone, the user's word must do.
            known = _weights_digest(then)
    if not then or (known and known != _weights_digest(now)):
        raise InputError(
            f"Cannot go on from {origin.path}: it began from {then or 'random weights'}, and {KEY}={now} has "
            "other weights. Undo that, or start a new run with another run.dir."
        )
    return known


def code_digests(config: RunConfig) -> dict[str, str]:
    """Of each plug-in, by its module."""
    names = config.model.family, config.task.name, config.optimizer.name, config.optimizer.schedule
    plugins = filter(is_plugin_name, [*names, *(reward.name for reward in config.task.rewards)])
    return {name.partition(":")[0]: digest for name in plugins if (digest := code_digest(name))}


def record_start(
    folder: RunFolder,
    config: RunConfig,
    origin: CheckpointInfo | None,
    provenance: dict[str, str],
    step: int,
    journal: Journal,
) -> None:
    """On the leader, once the state of that step is restored. With nothing left to train, it changes nothing."""
    resuming = origin and origin.folder.path == folder.path
    changes = changed_keys(origin.config, config) if origin else {}
    # The checkpoint knows nothing of a later start, or a rollback. config.yaml does, but may have been edited.
    if resuming:
        changes.pop("data.skip_batches", None)
        changes |= changed_keys(folder.config(), config)
    shown = ", ".join(
        f"{key} from {old!s:.{_MOST_SHOWN}} to {new!s:.{_MOST_SHOWN}}" for key, (old, new) in changes.items()
    )
    if step == config.run.steps:
        if changes.keys() - {f"run.{name}" for name in LENGTHS}:
            say(f"No step is left to train, so config.yaml stays as it was, without these changes: {shown}.")
        return
    if resuming:  # A new run has written it already.
        folder.write_config(config.to_yaml())
    if changes:
        journal.event("config_changed", step=step, keys=changes)
        say(f"After step {step}, changing {shown}.")
    then = origin.provenance if origin else {}
    if edited := [name for name, digest in provenance.items() if then.get(name, digest) != digest]:
        journal.event("code_changed", step=step, modules=edited)
        say(f"The code of {', '.join(edited)} has changed since step {step} was saved.")


def changed_keys(before: RunConfig, after: RunConfig) -> dict[str, tuple[Any, Any]]:
    old, new = (each.to_keys() | {"mesh": str(each.mesh)} for each in (before, after))
    keys = (key for key in old | new if not key.startswith(_NO_NEWS))
    return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}


def _weights_digest(name: str) -> str:
    return checkpoint_digest(find_info(name)) if run_behind(name) else files_digest(name)
