"""Attention in plain XLA operations. In all kernels, queries arrive already scaled."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from ....sharding.context_parallel import QueryShard
from ..matmul import wide_einsum

type Queries = Float[Array, "batch queries heads head_dim"]
type Keys = Float[Array, "batch keys kv_heads head_dim"]
type Values = Float[Array, "batch keys kv_heads value_dim"]
type Attended = Float[Array, "batch queries heads value_dim"]
# A logit for each head that joins the softmax's denominator and has no value. No cap applies to it.
type Sinks = Float[Array, " heads"]
type SegmentIds = Int[Array, "batch keys"]
type Mask = Bool[Array, "batch queries keys"]

MASKED = -1e30  # A masked score. It is finite, because a query may see nothing of a whole block.
_MIN_BLOCK, _MAX_BLOCKS = 128, 8
_MOST_KEYS_KEPT = 1024


@dataclass(frozen=True)
class MaskSpec:
    """Who attends to whom within a document, and how far a score may go."""

    window: int | None = None
    causal: bool = True
    cap: float | None = None

    def in_reach(self, query: Any, key: Any) -> Any:
        """Whether the token at one index may attend to that at another."""
        earlier = query >= key if self.causal else query + key >= 0
        return earlier if self.window is None else earlier & (query - self.window < key)


def soft_cap(logits: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(logits / cap) if cap else logits


def visible(
    segment_ids: SegmentIds, queries: Int[Array, " queries"], keys: slice, mask_spec: MaskSpec
) -> Mask:
    near = mask_spec.in_reach(queries[:, None], jnp.arange(segment_ids.shape[1])[keys])
    return near & (
        jnp.take(segment_ids, queries, axis=1, mode="clip")[..., None] == segment_ids[:, None, keys]
    )


def masked_attention(
    q: Queries, k: Keys, v: Values, mask: Mask, cap: float | None, sinks: Sinks | None = None
) -> Attended:
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = wide_einsum("bqhgd,bkhd->bhgqk", grouped, k)
    scores = jnp.where(mask[:, None, None], soft_cap(scores, cap), -jnp.inf)
    if sinks is None:
        weights = jax.nn.softmax(scores)
    else:
        log_sums = jax.nn.logsumexp(scores, -1, keepdims=True)
        weights = jnp.exp(scores - jnp.logaddexp(log_sums, sinks.reshape(k.shape[2], -1, 1, 1)))
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), v).reshape(*q.shape[:3], -1)


def reference_attention(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: SegmentIds,
    query_shard: QueryShard,
    sinks: Sinks | None,
    mask_spec: MaskSpec,
) -> Attended:
    return masked_attention(
        q, k, v, visible(segment_ids, query_shard.mine, slice(None), mask_spec), mask_spec.cap, sinks
    )


def blocked_attention(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: SegmentIds,
    query_shard: QueryShard,
    sinks: Sinks | None,
    mask_spec: MaskSpec,
) -> Attended:
    """For the CPU: each block of queries meets only the keys that it can reach, in straight-line code."""
    size = max(_MIN_BLOCK, -(-q.shape[1] // _MAX_BLOCKS))
    # In long rows, the scores would outweigh all else that the backward pass keeps.
    attend = functools.partial(masked_attention, cap=mask_spec.cap, sinks=sinks)
    attend = jax.checkpoint(attend) if k.shape[1] > _MOST_KEYS_KEPT else attend
    blocks = []
    for start in range(0, q.shape[1], size):
        block = slice(start, start + size)
        indices = query_shard.indices[:, block]
        first = max(indices.min() - mask_spec.window + 1, 0) if mask_spec.window else 0
        keys = slice(first, indices.max() + 1 if mask_spec.causal else None)
        blocks.append(
            attend(
                q[:, block],
                k[:, keys],
                v[:, keys],
                visible(segment_ids, query_shard.mine[block], keys, mask_spec),
            )
        )
    return checkpoint_name(jnp.concatenate(blocks, axis=1), "attention")
