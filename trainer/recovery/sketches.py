"""Compares two states block by block, where honest results differ by rounding and no device has room for both."""

import functools
import itertools
from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, PyTree

from ...sharding.layout import jit_on
from ...sharding.placement import fetched

_BLOCK, _PROJECTIONS = 1024, 4
# Of a block's norm. In 16 bits, honest gradients differ by a few hundredths.
_TOLERANCE = 0.1

type Sketch = Float[np.ndarray, "blocks norm_and_projections"]
type Sketches = dict[tuple[Any, Any], Sketch]
"""By device and by kind of array, such as the weights or Adam's first moments."""


def sketch(tree: PyTree[Array]) -> Sketches:
    """Of what this host's devices hold, in a two-hundredth of its size."""
    parts = defaultdict(list)
    for path, array in jax.tree.leaves_with_path(tree):
        kind = tuple(itertools.takewhile(lambda key: not isinstance(key, jax.tree_util.DictKey), path))
        array = fetched(array)
        for shard in _program(array.sharding)(array).addressable_shards:
            parts[shard.device, kind].append(np.asarray(shard.data))
    return {key: np.concatenate(each) for key, each in parts.items()}


def devices_that_differ(first: Sketches, second: Sketches) -> set[Any]:
    return {device for (device, kind), each in first.items() if _differ(each, second[device, kind])}


def _differ(first: Sketch, second: Sketch) -> bool:
    """Random projections keep distances (Johnson and Lindenstrauss), so no change of sign or place cancels."""
    finite = np.isfinite(first).all(1)
    if (finite != np.isfinite(second).all(1)).any():
        return True
    first, second = first[finite].astype(np.float64), second[finite].astype(np.float64)
    norms = np.minimum(first[:, 0], second[:, 0])
    distances = np.sqrt(np.square(first - second)[:, 1:].mean(1))
    # A gradient that should be zero, as that of the keys' bias, is all rounding. It is held to its neighbours' size.
    usual = np.median(norms[norms > 0]) if norms.any() else 0
    return bool((distances > _TOLERANCE * np.maximum(norms, usual)).any())


@functools.cache
def _program(sharding: NamedSharding) -> Any:
    mesh: Any = sharding.mesh
    each_device = PartitionSpec(mesh.axis_names)
    return jit_on(
        mesh, jax.shard_map(_sketch_shard, in_specs=sharding.spec, out_specs=each_device, check_vma=False)
    )


def _sketch_shard(shard: Array) -> Float[Array, "blocks norm_and_projections"]:
    blocks = jnp.pad(shard.ravel(), (0, -shard.size % _BLOCK)).reshape(-1, _BLOCK).astype(jnp.float32)
    directions = np.random.default_rng(0).standard_normal((_PROJECTIONS, _BLOCK), np.float32)
    # Sums of products fuse into one pass over the shard, where a matmul would round its factors.
    return jnp.stack([jnp.linalg.norm(blocks, axis=1), *((blocks * each).sum(1) for each in directions)], 1)
