"""Attention in plain XLA operations. In all kernels, queries arrive already scaled."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ...sharding.attention import Share

type Queries = Float[Array, "batch queries heads head_dim"]
type Keys = Float[Array, "batch keys kv_heads head_dim"]
type Segments = Int[Array, "batch keys"]
type Mask = Bool[Array, "batch queries keys"]

_MIN_BLOCK, _MAX_BLOCKS = 128, 8
_MOST_KEYS_KEPT = 1024


def in_reach(query: Any, key: Any, window: int | None) -> Any:
    """Whether the token at one index may attend to that at another."""
    return query >= key if window is None else (query >= key) & (query - window < key)


def visible(segments: Segments, queries: Int[Array, " queries"], keys: slice, window: int | None) -> Mask:
    near = in_reach(queries[:, None], jnp.arange(segments.shape[1])[keys], window)
    return near & (jnp.take(segments, queries, axis=1, mode="clip")[..., None] == segments[:, None, keys])


def masked_attention(q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -jnp.inf))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v).reshape(q.shape)


def reference_attention(
    q: Queries, k: Keys, v: Keys, segments: Segments, share: Share, window: int | None
) -> Queries:
    return masked_attention(q, k, v, visible(segments, share.mine, slice(None), window))


def blocked_attention(
    q: Queries, k: Keys, v: Keys, segments: Segments, share: Share, window: int | None
) -> Queries:
    """Each block of queries meets only the keys that it can reach, which nearly halves the work."""
    size = max(_MIN_BLOCK, -(-q.shape[1] // _MAX_BLOCKS))
    # In long rows, the scores would outweigh all else that the backward pass keeps.
    attend = jax.checkpoint(masked_attention) if k.shape[1] > _MOST_KEYS_KEPT else masked_attention
    blocks = []
    for start in range(0, q.shape[1], size):
        block = slice(start, start + size)
        indices = share.indices[:, block]
        keys = slice(max(indices.min() - window + 1, 0) if window else 0, indices.max() + 1)
        blocks.append(
            attend(q[:, block], k[:, keys], v[:, keys], visible(segments, share.mine[block], keys, window))
        )
    return jnp.concatenate(blocks, axis=1)
