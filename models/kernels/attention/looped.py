"""Flash attention in plain XLA loops, for an accelerator that has no kernel. Its memory is linear in the length."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from ....runtime.annotations import stating_trips
from ....sharding.context_parallel import QueryShard
from .blocks import TokenInfo, blocks_computed, classify, filled, queries_and_keys, sinks_or_masked, span
from .plain import MASKED, Attended, Keys, MaskSpec, Queries, SegmentIds, Sinks, Values, soft_cap

_LONGEST_BLOCK = 512
_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def looped_attention(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: SegmentIds,
    query_shard: QueryShard,
    sinks: Sinks | None,
    mask_spec: MaskSpec,
) -> Attended:
    count = -(-q.shape[1] // _LONGEST_BLOCK)
    size = -(-q.shape[1] // count)
    queries, keys = queries_and_keys(segment_ids, query_shard, size)
    spans = span(classify(queries, keys, (size, size), mask_spec)[0].any(0))

    def in_blocks(x: Array) -> Array:
        return filled(x, size).reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)

    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    blocks = jax.tree.map(in_blocks, (grouped, k, v, queries, keys))
    sinks = sinks_or_masked(sinks, q.shape[2]).reshape(k.shape[2], -1, 1)
    trips = blocks_computed(query_shard, (size, size), mask_spec) / count
    out = _attend(mask_spec, trips, *blocks, spans, sinks)
    return out.swapaxes(0, 1).reshape(len(q), -1, q.shape[2], v.shape[3])[:, : q.shape[1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(mask_spec: MaskSpec, trips: float, *blocks: Any) -> Array:
    return _forward(mask_spec, trips, *blocks)[0]


def _forward(mask_spec: MaskSpec, trips: float, *blocks: Any) -> tuple[Array, Any]:
    q, k, v, queries, keys, spans, sinks = blocks

    def one_block(q: Array, queries: TokenInfo, span: Any) -> tuple[Array, Array]:
        def visit(n: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            out, peak, total = carry
            scores, mask = _scores(mask_spec, q, k[n], queries, keys, n)
            scores = jnp.where(mask, scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            out = out * fade + _einsum("bqhgk,bkhd->bqhgd", weights.astype(q.dtype), v[n])
            return out, new_peak, total * fade + weights.sum(-1, keepdims=True)

        out, zeros = (jnp.zeros((*q.shape[:-1], width)) for width in (v.shape[-1], 1))
        out, peak, total = _loop(trips, span, visit, (out, zeros + sinks, zeros + 1))
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    results = jax.lax.map(lambda block: one_block(*block), (q, queries, spans))
    out, log_sums = checkpoint_name(results, "attention")
    return out, (blocks, out, log_sums)


def _backward(mask_spec: MaskSpec, trips: float, kept: Any, d_out: Array) -> tuple[Any, ...]:
    (q, k, v, queries, keys, spans, sinks), out, log_sums = kept

    def one_block(d_keys: tuple[Array, Array], block: Any) -> tuple[Any, tuple[Array, Array]]:
        q, queries, span, out, d_out, log_sums = block
        expected = (out.astype(jnp.float32) * d_out).sum(-1, keepdims=True)

        def visit(n: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            dq, dk, dv = carry
            scores, mask = _scores(mask_spec, q, k[n], queries, keys, n)
            weights = jnp.where(mask, jnp.exp(scores - log_sums), 0)
            d_scores = weights * (_einsum("bqhgd,bkhd->bqhgk", d_out, v[n]) - expected)
            d_scores = (d_scores * (1 - jnp.square(scores / mask_spec.cap) if mask_spec.cap else 1)).astype(
                q.dtype
            )
            return (
                dq + _einsum("bqhgk,bkhd->bqhgd", d_scores, k[n]),
                dk.at[n].add(_einsum("bqhgk,bqhgd->bkhd", d_scores, q)),
                dv.at[n].add(_einsum("bqhgk,bqhgd->bkhd", weights.astype(q.dtype), d_out)),
            )

        dq, dk, dv = _loop(trips, span, visit, (jnp.zeros(q.shape), *d_keys))
        return (dk, dv), (dq.astype(q.dtype), -(jnp.exp(sinks - log_sums) * expected).sum((0, 1)))

    zeros = jnp.zeros(k.shape), jnp.zeros(v.shape)
    (dk, dv), (dq, d_sinks) = jax.lax.scan(one_block, zeros, (q, queries, spans, out, d_out, log_sums))
    return dq, dk.astype(k.dtype), dv.astype(v.dtype), None, None, None, d_sinks.sum(0)


_attend.defvjp(_forward, _backward)


def _scores(
    mask_spec: MaskSpec, q: Array, k: Array, queries: TokenInfo, keys: TokenInfo, n: Array
) -> tuple[Array, Array]:
    mask = mask_spec.in_reach(queries.position[..., None], keys.position[n][:, None])
    mask &= queries.segment[..., None] == keys.segment[n][:, None]
    return soft_cap(_einsum("bqhgd,bkhd->bqhgk", q, k), mask_spec.cap), mask[:, :, None, None]


def _loop[T](trips: float, span: Any, visit: Callable[[Array, T], T], carry: T) -> T:
    with stating_trips(trips):
        return jax.lax.fori_loop(span[0], span[1], visit, carry)
