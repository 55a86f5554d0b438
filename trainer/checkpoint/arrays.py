"""A state as Orbax stores it: nested dictionaries, with no class of ours or of Optax in them."""

from typing import Any

import jax
import orbax.checkpoint as ocp
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PyTree

from ...configs.errors import RunError
from ...configs.paths import Path
from ..optimizers import path_names


def as_dictionaries(tree: PyTree) -> dict[str, Any]:
    return unflatten_dict({path_names(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)})


def restore[T](path: Path, like: T) -> T:
    """Reads the arrays that `like` describes, which may be only some, straight onto their shardings."""
    wanted = as_dictionaries(like)
    arguments = ocp.checkpoint_utils.construct_restore_args(wanted)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            found = checkpointer.restore(
                path, ocp.args.PyTreeRestore(wanted, arguments, partial_restore=True)
            )
    except Exception as error:  # Orbax and TensorStore raise everything down to a bare Exception.
        raise RunError(f"Cannot read the checkpoint {path}: {str(error)[:300]}") from error
    arrays = flatten_dict(found)
    return jax.tree.map_with_path(lambda key, _: arrays[path_names(key)], like)
