"""A state as Orbax stores it: nested dictionaries, with no class of ours or of Optax in them.

These use Orbax's handler without its checkpointers, whose barriers would leave every other host waiting for
minutes after one has failed.
"""

import asyncio
import contextlib
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import orbax.checkpoint as ocp
import tensorstore
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree
from orbax.checkpoint._src.serialization import tensorstore_utils

from ..common.errors import RunError
from ..common.paths import Path
from ..common.process import on_return
from ..common.storage import PASSING_ERRORS, make_folder, write_atomically
from ..journal import Damaged
from ..journal.folder import ORBAX_MARKER
from ..models.trees import TreePath, dotted, path_names
from ..runtime import hosts
from . import orbax_s3
from .checksums import Checksummer

CHUNK_BYTES = 32 << 20
# These say nothing about the checkpoint, which may be read at the next try.
_NOT_DAMAGE = re.compile(
    rf"{PASSING_ERRORS}|Out of memory|ExpiredToken|^(Permission|Connection\w*|Timeout|Http|Memory)Error"
)


def start_writing(path: Path, tree: PyTree) -> Callable[[], None]:
    """Returns once this host's shards are in its memory, with a function that waits until they are stored."""
    make_folder(path)
    _mute_echoes()
    nested = _nested(tree)
    chunking = jax.tree.map_with_path(_chunking, nested)
    arguments = ocp.args.PyTreeSave(nested, chunking, ocdbt_target_data_file_size=orbax_s3.prepare(path))
    saving = ocp.PyTreeCheckpointHandler().async_save(path, args=arguments)
    with ThreadPoolExecutor(1) as thread:  # In a notebook this thread already runs an event loop.
        writes = jax.tree.leaves(thread.submit(asyncio.run, saving).result())

    def wait() -> None:
        # All must have ended before a failed save is cleared away.
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda write: write.result(), writes))

    return wait


def finish_writing(path: Path) -> None:
    """For one host, once all have written."""
    ocp.PyTreeCheckpointHandler().finalize(path)
    write_atomically(path / ORBAX_MARKER, [])


def read_checked[T](path: Path, checksums: dict[str, int], like: T, checksummer: Checksummer) -> T:
    arrays = _read(path, like)
    wrong = [name for name, value in checksummer(arrays).by_name().items() if value != checksums.get(name)]
    # Each host has checksummed its own replicas, so only together do they know.
    if wrong := hosts.first(wrong[:1]):
        raise Damaged(path, f"{wrong[0]} fails its checksum")
    return arrays


def open_array(path: Path, names: TreePath, like: jax.ShapeDtypeStruct) -> Any:
    """As a TensorStore, of which nothing is read or checked yet."""
    orbax_s3.prepare(path)
    with reading(path):
        spec = {
            "driver": "zarr",
            "kvstore": tensorstore_utils.build_kvstore_tspec(os.fspath(path), dotted(names)),
        }
        store = tensorstore.open(spec, read=True, context=tensorstore_utils.get_ts_context()).result()
        if (store.shape, store.dtype.numpy_dtype) != (like.shape, like.dtype):
            raise ValueError(f"it has no {'/'.join(names)} of shape {like.shape}")
    return store


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # As TensorStore raises all.
        raise _unreadable(path, _described(error)) from None


def _chunking(key: Any, array: Any) -> ocp.SaveArgs:
    """A chunk is read whole, and Orbax's span all layers. An export needs the weights' to be small."""
    if path_names(key)[0] == "opt_state" or array.nbytes <= CHUNK_BYTES:
        return ocp.SaveArgs()
    stacked = range(array.ndim - 2)
    apart = (axis for axis in stacked if math.prod(array.shape[axis:]) * array.itemsize > CHUNK_BYTES)
    return ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES, shard_axes=tuple(apart))


def _read[T](path: Path, like: T) -> T:
    """The arrays that `like` describes, which may be only some, on their shardings. All hosts fail together."""
    orbax_s3.prepare(path)
    wanted, arrays, problem = _nested(like), like, None
    arguments = ocp.args.PyTreeRestore(
        wanted, ocp.checkpoint_utils.construct_restore_args(wanted), partial_restore=True
    )
    try:
        found = flatten_dict(ocp.PyTreeCheckpointHandler().restore(path, args=arguments))
        arrays = jax.tree.map_with_path(lambda key, one: _checked(found, path_names(key), one), like)
    except Exception as error:  # Orbax and TensorStore raise everything down to a bare Exception.
        _mute_echoes()
        problem = _described(error)
    if problem := hosts.first(problem):
        raise _unreadable(path, problem)
    return arrays


def _described(error: Exception) -> str:
    cause = error.__cause__ or error
    return f"{type(cause).__name__}: {' '.join(str(cause).split())[:300]}"


def _unreadable(path: Path, problem: str) -> Exception:
    if _NOT_DAMAGE.search(problem):
        return RunError(f"Cannot read the checkpoint {path} ({problem}).")
    return Damaged(path, f"it cannot be read ({problem})")


def _mute_echoes() -> None:
    """Orbax logs a failure that it also raises, and each read or write that it then drops would print a page."""
    if _not_from_orbax in logging.getLogger("asyncio").filters:
        return
    abandoned, usual = re.compile("TensorStore|Event loop is closed|GeneratorExit"), sys.unraisablehook
    sys.unraisablehook = lambda lost: abandoned.search(repr(lost.exc_value)) or usual(lost)
    on_return(setattr, sys, "unraisablehook", usual)
    for name, keep in (("asyncio", _not_from_orbax), ("absl", _not_from_its_threads)):
        logging.getLogger(name).addFilter(keep)
        on_return(logging.getLogger(name).removeFilter, keep)


def _not_from_orbax(record: logging.LogRecord) -> bool:
    return "orbax" not in logging.Formatter().format(record)


def _not_from_its_threads(record: logging.LogRecord) -> bool:
    return "_SignalingThread.run()" not in record.getMessage()


def _nested(tree: PyTree) -> dict[str, Any]:
    return unflatten_dict({path_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)})


def _checked(found: dict[Any, Any], path: tuple[str, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
    array = found.get(path)
    if not isinstance(array, jax.Array) or (array.shape, array.dtype) != (like.shape, like.dtype):
        raise ValueError(f"it has no {'/'.join(path)} of shape {like.shape}")
    return array
