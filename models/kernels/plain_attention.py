"""Attention in plain XLA operations. Queries arrive already scaled."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

type Queries = Float[Array, "batch queries heads head_dim"]
type Keys = Float[Array, "batch keys kv_heads head_dim"]
type Segments = Int[Array, "batch length"]

_MIN_BLOCK, _MAX_BLOCKS = 128, 8


def masked_attention(q: Queries, k: Keys, v: Keys, visible: Bool[Array, "batch queries keys"]) -> Queries:
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v).reshape(q.shape)


def reference_attention(q: Queries, k: Keys, v: Keys, segments: Segments) -> Queries:
    return masked_attention(q, k, v, _visible(segments, 0, q.shape[1]))


def blocked_attention(q: Queries, k: Keys, v: Keys, segments: Segments) -> Queries:
    """Each block of queries meets only the keys up to its end, which nearly halves the work."""
    length = q.shape[1]
    size = max(_MIN_BLOCK, -(-length // _MAX_BLOCKS))
    blocks = []
    for start in range(0, length, size):
        stop = min(start + size, length)
        blocks.append(
            masked_attention(q[:, start:stop], k[:, :stop], v[:, :stop], _visible(segments, start, stop))
        )
    return jnp.concatenate(blocks, axis=1)


def _visible(segments: Segments, start: int, stop: int) -> Bool[Array, "batch queries keys"]:
    causal = jnp.arange(start, stop)[:, None] >= jnp.arange(stop)
    return causal & (segments[:, start:stop, None] == segments[:, None, :stop])
