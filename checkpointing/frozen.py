"""`RUN/frozen/`: the weights that a run never changes. They are written once, and checked like a checkpoint.

Format 1 has float32 arrays of the run's own model. Format 2 may also have narrow ones, and other models.
"""

from typing import Any

from jaxtyping import PyTree

from ..common.errors import InputError, RunError
from ..common.plugins import refuse_code_in
from ..configs.families import family_of
from ..configs.hub.init_from import KEY, run_behind
from ..configs.loading import config_from
from ..configs.model.lora import Storage
from ..journal.folder import FROZEN, RunFolder
from ..models.sharded import ShardedModel
from ..models.trees import Params
from ..runtime import hosts
from ..sharding.layout import Layout
from ..sharding.placement import Placement, stored_shapes
from .arrays import finish_writing, read_checked, start_writing
from .checksums import Checksummer
from .info import candidate_steps

FORMATS = (1, 2)


def read_frozen(folder: RunFolder, placements: PyTree[Placement], layout: Layout) -> Params:
    if not placements:
        return {}
    checksums, like = frozen_record(folder)["checksums"], stored_shapes(placements)
    return read_checked(folder.checkpoint_path(FROZEN), checksums, like, Checksummer(layout))


def store_frozen(folder: RunFolder, weights: Params, model: ShardedModel) -> None:
    path = folder.checkpoint_path(FROZEN)
    record: dict[str, Any] = {"format": 1, "checksums": Checksummer(model.layout)(weights).by_name()}
    if model.definition.narrow or model.others:
        others = {
            name: {"storage": other.definition.storage, "model": other.config.model.model_dump(mode="json")}
            for name, other in model.others.items()
        }
        record |= {"format": 2, "models": others}
    try:
        if hosts.is_leader():
            folder.delete_checkpoint(FROZEN)
        hosts.barrier("cleared")
        start_writing(path, weights)()
        hosts.barrier("written")
        if hosts.is_leader():
            finish_writing(path)
            folder.commit_checkpoint(FROZEN, record)
    except (OSError, ValueError) as error:
        raise RunError(
            f"Cannot save {path}: {error!s:.300}. Free some space, or check the storage."
        ) from error


def other_model(beside: ShardedModel, name: str, source: str, storage: Storage) -> ShardedModel:
    """A run that resumes or branches has the model's shape on record, and does not open its source."""
    config, folder = beside.config, _origin(beside)
    if folder:
        stored = frozen_record(folder).get("models", {}).get(name)
        if not stored or (stored["model"]["init_from"], stored["storage"]) != (source, storage):
            then = f"{stored['model']['init_from']} in {stored['storage']}" if stored else "none"
            raise InputError(
                f"Cannot go on from {folder.path}: its {name} was {then}, and is now {source} in {storage}. "
                "Undo that, or start a new run with another run.dir."
            )
        refuse_code_in(folder.path, stored["model"]["family"])
        model = family_of(stored["model"]).model_validate(stored["model"])
    else:
        try:
            model = config_from({"model": {"init_from": source}}).model.model_copy(
                update={"init_from": source}
            )
        except InputError as error:  # The user wrote no such key.
            raise InputError(f"The {name}: {str(error).removeprefix(f'{KEY}: ')}") from None
    if config.data.seq_len > (model.longest_row or config.data.seq_len):
        raise InputError(
            f"data.seq_len={config.data.seq_len} is more than the {name}'s {model.longest_row} positions. "
            "Shorten the rows."
        )
    if obstacle := config.model_copy(update={"model": model}).workload.obstacle(beside.layout.sizes):
        raise InputError(f"The mesh does not suit the {name}, {source}: {obstacle} Change the mesh.")
    return beside.beside(model, storage)


def _origin(model: ShardedModel) -> RunFolder | None:
    """The run whose frozen weights this one will read. Without a checkpoint, a run begins anew."""
    run = model.config.run
    own, parent = run_behind(run.dir), run.branch_from and run_behind(run.branch_from)
    if own and candidate_steps(folder := RunFolder(own)):
        return folder
    return RunFolder(parent) if parent else None


def frozen_record(folder: RunFolder) -> dict[str, Any]:
    record = folder.checkpoint_record(FROZEN)
    if record.get("format") not in FORMATS:
        raise InputError(
            f"{folder.checkpoint_path(FROZEN)} has format {record.get('format')}, but this meshrun reads up to "
            f"{FORMATS[-1]}. Upgrade meshrun."
        )
    return record
