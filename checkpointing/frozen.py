"""`RUN/frozen/`: the weights that a run never changes. They are written once, and checked like a checkpoint.

Format 1 has float32 arrays of the run's own model. Format 2 may also have narrow ones, and other models.
"""

from typing import Any

from jaxtyping import PyTree

from ..common.errors import InputError, RunError
from ..configs.model.lora import Storage
from ..journal.folder import FROZEN, RunFolder
from ..models.sharded import ShardedModel
from ..models.trees import Params
from ..runtime import hosts
from ..sharding.layout import Layout
from ..sharding.placement import Placement, stored_shapes
from .arrays import finish_writing, read_checked, start_writing
from .checksums import Checksummer
from .frozen_info import frozen_record, other_shape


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
    model = other_shape(beside.config, name, source, storage)
    if obstacle := beside.config.model_copy(update={"model": model}).workload.obstacle(beside.layout.sizes):
        raise InputError(f"The mesh does not suit the {name}, {source}: {obstacle} Change the mesh.")
    return beside.beside(model, storage)
