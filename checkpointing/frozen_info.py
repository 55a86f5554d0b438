"""What `RUN/frozen/meshrun.json` says, and whether a further model suits a run. Neither needs JAX."""

from typing import Any

from ..common.errors import InputError
from ..common.plugins import refuse_code_in
from ..configs import RunConfig
from ..configs.data import SYNTHETIC
from ..configs.hub.init_from import describe, run_behind
from ..configs.hub.weight_files import stored_tensors
from ..configs.model import ModelConfig
from ..configs.model.lora import Storage
from ..configs.other_models import recorded_shape, source_shape
from ..corpus import Tokenizer, load_tokenizer
from ..corpus.tokenizer.files import find_tokenizer
from ..journal.folder import FROZEN, RunFolder
from .info import candidate_steps, find_info

FORMATS = (1, 2)


def frozen_record(folder: RunFolder) -> dict[str, Any]:
    record = folder.checkpoint_record(FROZEN)
    if record.get("format") not in FORMATS:
        raise InputError(
            f"{folder.checkpoint_path(FROZEN)} has format {record.get('format')}, but this meshrun reads up to "
            f"{FORMATS[-1]}. Upgrade meshrun."
        )
    return record


def other_shape(config: RunConfig, name: str, source: str, storage: Storage) -> ModelConfig:
    """A run that resumes or branches has it on record, and does not open the source."""
    if folder := _origin(config):
        stored = frozen_record(folder).get("models", {}).get(name)
        if not stored or (stored["model"]["init_from"], stored["storage"]) != (source, storage):
            then = f"{stored['model']['init_from']} in {stored['storage']}" if stored else "none"
            raise InputError(
                f"Cannot go on from {folder.path}: its {name} was {then}, and is now {source} in {storage}. "
                "Undo that, or start a new run with another run.dir."
            )
        refuse_code_in(folder.path, stored["model"]["family"])
        model = recorded_shape(stored["model"])
    else:
        model = source_shape(name, source)
    if config.data.seq_len > (model.longest_row or config.data.seq_len):
        raise InputError(
            f"data.seq_len={config.data.seq_len} is more than the {name}'s {model.longest_row} positions. "
            "Shorten the rows."
        )
    return model


def check_teacher(config: RunConfig) -> None:
    """Before any text is tokenised, and the cheapest checks first."""
    if config.task.name != "distill" or not (source := config.task.teacher):
        return
    teacher = other_shape(config, "teacher", source, "bf16")
    if _origin(config):
        return
    if "distill" not in teacher.tasks:
        raise InputError(
            f"The teacher, {source}, is a {teacher.family} and predicts no next token. Choose another."
        )
    if any(each.path != SYNTHETIC for each in config.data.train_sources):
        _check_tokenizer(config, source)
    (find_info if run_behind(source) else stored_tensors)(source)


def _check_tokenizer(config: RunConfig, source: str) -> None:
    data, (_, name) = config.data, describe(source)
    if not name and "tokenizer" not in data.model_fields_set:
        raise InputError(
            f"The teacher, {source}, has no tokenizer.json, and byte ids would mean other tokens to it. Set "
            "data.tokenizer to the tokenizer that it was trained with, or to `bytes` if you do mean that."
        )
    if not name or name == data.tokenizer:
        return
    if difference := _difference(load_tokenizer(data), find_tokenizer(name, None)):
        student = config.model.init_from
        raise InputError(
            f"The teacher, {source}, has another tokenizer than {student or f'data.tokenizer={data.tokenizer}'}: "
            f"{difference}. "
            + ("Choose a teacher with the student's." if student else f"Set data.tokenizer={name}.")
        )


def _difference(student: Tokenizer, teacher: Tokenizer) -> str | None:
    """The teacher may have further added tokens, which no text of the student's holds."""
    ours, theirs = ({id_: token for token, id_ in each.vocab.items()} for each in (student, teacher))
    added = {token["id"] for token in teacher.spec.get("added_tokens") or ()}
    for id_ in sorted(ours.keys() | (theirs.keys() - added)):
        if ours.get(id_) != theirs.get(id_):
            one, other = (repr(each[id_]) if id_ in each else "no token" for each in (theirs, ours))
            return f"id {id_} is {one} to the teacher, and {other} to the student"
    return None


def _origin(config: RunConfig) -> RunFolder | None:
    """The run whose frozen weights this one will read. Without a checkpoint, a run begins anew."""
    run = config.run
    own, parent = run_behind(run.dir), run.branch_from and run_behind(run.branch_from)
    if own and candidate_steps(folder := RunFolder(own)):
        return folder
    return RunFolder(parent) if parent else None
