"""The published model under a LoRA run, and the adapters that lie between them. It needs no JAX."""

import hashlib
import json
from typing import NamedTuple

from ...checkpointing.info import CheckpointInfo, load_info
from ...common.errors import InputError
from ...configs.families import family_of
from ...configs.hub.config_json import TRAINING_KEYS
from ...configs.hub.init_from import KEY, describe, run_behind
from ...configs.hub.peft import PeftAdapter, find_adapter
from ...configs.hub.source_files import files_digest
from ...journal import RunFolder

# The head is exported with the adapters, and the others change no logit of the same input.
_MAY_DIFFER = {*TRAINING_KEYS, "labels", "image_mean", "image_std"}


class Lineage(NamedTuple):
    runs: list[CheckpointInfo]
    """Each began from the next one, merged."""
    adapter: PeftAdapter | None
    """What the last of them began from, if not the base itself."""
    base: str


def checkpoint_digest(info: CheckpointInfo) -> str:
    return hashlib.sha256(json.dumps(info.checksums, sort_keys=True).encode()).hexdigest()[:16]


def no_base(cause: str) -> InputError:
    return InputError(
        f"PEFT would not give this run's logits on any base: {cause}. Leave out --adapter to export the whole model."
    )


def lineage_of(info: CheckpointInfo) -> Lineage:
    runs, seen = [info], set()
    while True:
        model, known, name = info.config.model, info.provenance.get(KEY), info.folder.path
        if not model.lora:
            raise no_base(f"it stems from {name}, which trained all weights")
        if model.base:
            raise no_base(f"Transformers does not have {model.family}")
        if not (source := model.init_from) or name in seen:
            raise no_base(
                f"{name} began from random weights" if not source else f"{name} names itself as {KEY}"
            )
        seen.add(name)
        if not (run := run_behind(source)):
            break
        folder = RunFolder(run)
        kept = [load_info(folder, step) for step in folder.checkpoint_steps()]
        # A branch may name its parent as the source, but shares its frozen weights and goes on with its adapters.
        if kept and kept[-1].provenance.get(KEY) == known and (known or info.config.run.branch_from):
            info = kept[-1]
            continue
        if not (kept := [each for each in kept if known in (None, checkpoint_digest(each))]):
            raise no_base(f"{source} no longer has the checkpoint that {name} began from")
        runs.append(info := kept[-1])
    try:
        keys, adapter, digest = describe(source)[0], find_adapter(source), files_digest(source)
    except InputError as error:
        cause = str(error).removeprefix(f"{KEY}: ").partition(". ")[0]
        raise no_base(f"{name} began from {source}, which must be put back ({cause})") from None
    if known not in (None, digest):
        raise no_base(f"{source} has changed since {name} began from it")
    theirs, ours = family_of(keys).model_validate(keys).model_dump(), runs[0].config.model.model_dump()
    for key in sorted(ours.keys() - _MAY_DIFFER):
        if theirs.get(key) != ours[key]:
            raise no_base(f"the run has model.{key}={ours[key]}, and {source} has {theirs.get(key)}")
    return Lineage(runs, adapter, adapter.base if adapter else source)
