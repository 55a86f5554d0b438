"""The weights that a run never changes: `RUN/frozen/`, written once and checked like a checkpoint."""

from ...configs import RunError
from ...journal import RunFolder
from ...journal.folder import FROZEN
from ...models.blueprint import Params
from .. import hosts
from ..placement import stored_form
from ..program import Program
from .arrays import checksums_of, finish_writing, read_checked, start_writing
from .record import FORMAT


def read_frozen(folder: RunFolder, program: Program) -> Params:
    if not (like := stored_form(program.frozen_places)):
        return {}
    checksums = folder.checkpoint_record(FROZEN)["checksums"]
    return read_checked(folder.checkpoint_path(FROZEN), checksums, like, program.forms.audit)


def store_frozen(folder: RunFolder, program: Program, weights: Params) -> None:
    path = folder.checkpoint_path(FROZEN)
    checksums = checksums_of(program.forms.audit(weights))
    try:
        if hosts.is_leader():
            folder.delete_checkpoint(FROZEN)
        hosts.barrier("cleared")
        start_writing(path, weights)()
        hosts.barrier("written")
        if hosts.is_leader():
            finish_writing(path)
            folder.commit_checkpoint(FROZEN, {"format": FORMAT, "checksums": checksums})
    except (OSError, ValueError) as error:
        raise RunError(
            f"Cannot save {path}: {error!s:.300}. Free some space, or check the storage."
        ) from error
