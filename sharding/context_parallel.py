"""Context parallelism: `context` splits attention's queries, against gathered keys. `tensor` splits its heads."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from .axes import on_one_device, spec


@dataclass(frozen=True, eq=False)
class QueryShard:
    """Which of a row's queries each shard has, and which shard this is."""

    indices: Int[np.ndarray, "shards queries"]
    shard: Int[Array, ""] | int = 0

    @classmethod
    def whole(cls, length: int) -> "QueryShard":
        return cls(np.arange(length, dtype=np.int32)[None])

    @property
    def mine(self) -> Int[Array, " queries"]:
        return jnp.asarray(self.indices)[self.shard]


def per_shard(
    kernel: Callable[..., Array],
    q: Array,
    k: Array,
    v: Array,
    segment_ids: Array,
    balanced: bool = False,
    sinks: Array | None = None,
) -> Array:
    """Calls `kernel(q, k, v, segment_ids, query_shard, sinks)` with some rows, heads and queries, and all keys.

    If `balanced`, the arguments have been through `balance`.
    """
    length = q.shape[1]
    if on_one_device():
        return kernel(q, k, v, segment_ids, QueryShard.whole(length), sinks)
    sizes = jax.sharding.get_abstract_mesh().shape
    shards = sizes["context"]
    # An image's patches and class token are an odd number.
    if extra := -length % shards:
        q, k, v, segment_ids = (
            jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2)) for x in (q, k, v, segment_ids)
        )
        return per_shard(kernel, q, k, v, segment_ids, sinks=sinks)[:, :length]

    def local(q: Array, k: Array, v: Array, segment_ids: Array, sinks: Array | None) -> Array:
        if shards == 1:
            return kernel(q, k, v, segment_ids, QueryShard.whole(length), sinks)
        indices = np.arange(length, dtype=np.int32)
        k, v = jax.lax.all_gather((k, v), "context", axis=1, tiled=True)
        if balanced:
            order = np.ravel([(shard, 2 * shards - 1 - shard) for shard in range(shards)])
            indices = indices.reshape(2 * shards, -1)[order]
            k, v, segment_ids = (_reordered(x, np.argsort(order)) for x in (k, v, segment_ids))
        return kernel(
            q,
            k,
            v,
            segment_ids,
            QueryShard(indices.reshape(shards, -1), jax.lax.axis_index("context")),
            sinks,
        )

    # With fewer key-value heads than shards, each shard needs a copy of the one that its queries use.
    copies = math.lcm(k.shape[2], sizes["tensor"]) // k.shape[2]
    k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    heads, rows = spec(("batch", "length", "heads", None), q.shape), spec(("batch", None), segment_ids.shape)
    # The transpose of `shard_map` sums the sinks' gradient over the axes that their spec leaves out.
    in_specs = (heads, heads, heads, rows, spec(("heads",), q.shape[2:3]))
    # Pallas and cuDNN calls don't say over which axes their results vary.
    return jax.shard_map(local, in_specs=in_specs, out_specs=heads, check_vma=False)(
        q, k, v, segment_ids, sinks
    )


def can_balance(length: int) -> bool:
    shards = jax.sharding.get_abstract_mesh().shape.get("context", 1)
    return shards > 1 and length % (2 * shards) == 0


def balance(x: Shaped[Array, "batch length ..."]) -> Shaped[Array, "batch length ..."]:
    """Late queries see more keys, so each shard takes one early and one late part of a row (arXiv:2407.21783)."""
    return _along_context(_balance, x)


def unbalance(x: Shaped[Array, "batch length ..."]) -> Shaped[Array, "batch length ..."]:
    return _along_context(_unbalance, x)


def _along_context(move: Callable[[Array], Array], x: Array) -> Array:
    rows = spec(("batch", "length"), x.shape[:2])
    return jax.shard_map(move, in_specs=rows, out_specs=rows, check_vma=False)(x)


def _reordered(x: Array, order: np.ndarray) -> Array:
    parts = jnp.split(x, len(order), axis=1)
    return jnp.concatenate([parts[place] for place in order], axis=1)


def _routes(half: int) -> list[tuple[int, int]]:
    """Where each shard's first or second half goes: part p belongs to shard p, or to its mirror image."""
    shards = jax.lax.axis_size("context")
    return [(i, min(2 * i + half, 2 * shards - 1 - 2 * i - half)) for i in range(shards)]


def _balance(x: Array) -> Array:
    even, odd = (
        jax.lax.ppermute(part, "context", _routes(half)) for half, part in enumerate(jnp.split(x, 2, 1))
    )
    return jnp.concatenate(_swap_on_odd_shards(even, odd), 1)


def _unbalance(x: Array) -> Array:
    parts = enumerate(_swap_on_odd_shards(*jnp.split(x, 2, 1)))
    return jnp.concatenate(
        [jax.lax.ppermute(p, "context", [r[::-1] for r in _routes(half)]) for half, p in parts], 1
    )


def _swap_on_odd_shards(first: Array, second: Array) -> list[Array]:
    odd = jax.lax.axis_index("context") % 2 == 1
    return [jnp.where(odd, second, first), jnp.where(odd, first, second)]
