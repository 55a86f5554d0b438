"""This host's part of a state, in its memory. It fits only the mesh that it came from."""

from collections.abc import Mapping

import jax
import numpy as np
from jaxtyping import PyTree

from .arrays import by_name

type Shards = Mapping[str, np.ndarray]


def to_host(tree: PyTree) -> Shards:
    """Replicas are copied once."""
    shards = {
        _key(name, shard.index): shard.data
        for name, array in by_name(tree).items()
        for shard in array.addressable_shards
    }
    for shard in shards.values():
        shard.copy_to_host_async()
    # On the CPU a view would keep the next step from reusing the memory.
    return {key: np.array(shard) for key, shard in shards.items()}


def from_host[T](shards: Shards, like: T) -> T:
    def place(name: str, one: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.make_array_from_callback(one.shape, one.sharding, lambda index: shards[_key(name, index)])

    return jax.tree.structure(like).unflatten([place(*item) for item in by_name(like).items()])


def _key(name: str, index: tuple[slice, ...] | None) -> str:
    return f"{name}@{'.'.join(str(part.start or 0) for part in index or ())}"
