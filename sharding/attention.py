"""Attention over a mesh: `tensor` splits the heads, and `context` the queries, against gathered keys."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .axes import on_one_device, spec


@dataclass(frozen=True)
class Share:
    """Which of a row's queries each shard has, and which shard this is."""

    indices: Int[np.ndarray, "shards queries"]
    shard: Int[Array, ""] | int = 0

    @classmethod
    def whole(cls, length: int) -> "Share":
        return cls(np.arange(length, dtype=np.int32)[None])

    @property
    def mine(self) -> Int[Array, " queries"]:
        return jnp.asarray(self.indices)[self.shard]


def per_shard(kernel: Callable[..., Array], q: Array, k: Array, v: Array, segments: Array) -> Array:
    """Calls `kernel(q, k, v, segments, share)` with some rows, heads and queries, and all of their keys."""
    length = q.shape[1]
    if on_one_device():
        return kernel(q, k, v, segments, Share.whole(length))
    sizes = jax.sharding.get_abstract_mesh().shape
    shards = sizes["context"]
    # An image's patches and class token are an odd number.
    if shards > 1 and (extra := -length % (2 * shards)):
        padded = (jnp.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2)) for x in (q, k, v, segments))
        return per_shard(kernel, *padded)[:, :length]

    def local(q: Array, k: Array, v: Array, segments: Array) -> Array:
        if shards == 1:
            return kernel(q, k, v, segments, Share.whole(length))
        # Late queries see more keys, so each shard takes one early and one late part (arXiv:2407.21783).
        parts = np.arange(length, dtype=np.int32).reshape(2 * shards, -1)
        share = Share(
            np.concatenate([parts[:shards], parts[: shards - 1 : -1]], 1), jax.lax.axis_index("context")
        )
        k, v = jax.lax.all_gather((k, v), "context", axis=1, tiled=True)
        return _unbalance(kernel(_balance(q), k, v, segments, share))

    # With fewer key-value heads than shards, each shard needs a copy of the one that its queries use.
    copies = math.lcm(k.shape[2], sizes["tensor"]) // k.shape[2]
    k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    heads, rows = spec(("batch", "length", "heads", None), q.shape), spec(("batch", None), segments.shape)
    # Pallas and cuDNN calls don't say over which axes their results vary.
    return jax.shard_map(local, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False)(
        q, k, v, segments
    )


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
