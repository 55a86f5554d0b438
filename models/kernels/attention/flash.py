"""Flash attention (arXiv:2307.08691) in Pallas, for NVIDIA GPUs from Ampere on.

A program holds one block of queries, or of keys, and loops over just those blocks of the other that it meets.
The backward pass is two kernels, so that nothing is added atomically and every run gives the same bits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from ....sharding.context_parallel import QueryShard
from ..triton import Gpu, Tiling, matmul, triton_call
from .blocks import Blocks, TokenInfo, blocks_computed, classify, filled, queries_and_keys, span
from .plain import MASKED, Keys, MaskSpec, Queries, SegmentIds, soft_cap

_LOG2_E = math.log2(math.e)
_LONGEST_BLOCK = 128
# Forward and backward, by the bytes in a head: the rows that a program holds, and those of each turn of its loop.
_TILINGS = {
    128: (Tiling((128, 64), warps=4, stages=3), Tiling((64, 64), warps=4, stages=3)),
    256: (Tiling((128, 64), warps=8, stages=3), Tiling((128, 64), warps=8, stages=2)),
    512: (Tiling((64, 32), warps=4, stages=3), Tiling((32, 32), warps=4, stages=2)),
    1024: (Tiling((32, 16), warps=4, stages=2), Tiling((16, 16), warps=4, stages=1)),
}


class _Plan(NamedTuple):
    mask_spec: MaskSpec
    query_shard: QueryShard
    gpu: Gpu
    forward: Tiling
    backward: Tiling


def flash_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    segment_ids: SegmentIds,
    query_shard: QueryShard,
    mask_spec: MaskSpec,
    *,
    gpu: Gpu,
) -> Queries:
    # Triton's blocks have sides that are powers of two.
    width = max(pl.next_power_of_2(q.shape[-1]), 16)
    size = max(width * q.dtype.itemsize * (1 if gpu.roomy else 2), min(_TILINGS))
    plan = _Plan(mask_spec, QueryShard(query_shard.indices), gpu, *_TILINGS[min(size, max(_TILINGS))])
    whole = (filled(filled(x, _LONGEST_BLOCK), width, axis=3) for x in (q, k, v))
    out = _attend(plan, *whole, *queries_and_keys(segment_ids, query_shard, _LONGEST_BLOCK))
    return out[:, : q.shape[1], :, : q.shape[3]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(plan: _Plan, q: Queries, k: Keys, v: Keys, queries: TokenInfo, keys: TokenInfo) -> Queries:
    return _forward(plan, q, k, v, queries, keys)[0]


def _forward(
    plan: _Plan, q: Queries, k: Keys, v: Keys, queries: TokenInfo, keys: TokenInfo
) -> tuple[Queries, Any]:
    sums = jax.ShapeDtypeStruct((len(q), q.shape[2], q.shape[1]), jnp.float32)
    results = _over_queries(_forward_kernel, 2, plan, plan.forward, queries, keys, [q], [k, v], [q, sums])
    out, log_sums = checkpoint_name(results, "attention")
    return out, (q, k, v, queries, keys, out, log_sums)


def _backward(plan: _Plan, kept: Any, d_out: Queries) -> tuple[Queries, Keys, Keys, None, None]:
    q, k, v, queries, keys, out, log_sums = kept
    expected = (out.astype(jnp.float32) * d_out).sum(-1).swapaxes(1, 2)
    by_query = [q, d_out, log_sums, expected]
    (dq,) = _over_queries(_dq_kernel, 3, plan, plan.backward, queries, keys, by_query, [k, v], [q])
    dk, dv = _over_keys(plan, queries, keys, by_query, k, v)
    return dq, dk, dv, None, None


_attend.defvjp(_forward, _backward)


def _forward_kernel(
    mask_spec: MaskSpec, size: int, route: Any, queries: TokenInfo, keys: TokenInfo, *refs: Any
) -> None:
    q_ref, k_ref, v_ref, out_ref, log_sums_ref = refs
    q = q_ref[...]

    def visit(block: Any, masked: bool, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        out, peak, total = carry
        scores = soft_cap(matmul(q, k_ref[block], (1, 1)), mask_spec.cap) * _LOG2_E
        if masked:
            scores = jnp.where(_visible(mask_spec, queries, ..., keys, block), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, fade = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        out = out * fade[:, None] + matmul(weights.astype(q.dtype), v_ref[block])
        return out, new_peak, total * fade + weights.sum(1)

    zeros = jnp.zeros(len(q), jnp.float32)
    out, peak, total = _follow(route, size, visit, (jnp.zeros(q.shape, jnp.float32), zeros + MASKED, zeros))
    total = jnp.maximum(total, 1)  # Only that of a filler is less.
    out_ref[...] = (out * (1 / total)[:, None]).astype(q.dtype)
    log_sums_ref[...] = peak + jnp.log2(total)


def _dq_kernel(
    mask_spec: MaskSpec, size: int, route: Any, queries: TokenInfo, keys: TokenInfo, *refs: Any
) -> None:
    *by_query, k_ref, v_ref, dq_ref = refs
    q, d_out, log_sums, expected = (ref[...] for ref in by_query)

    def visit(block: Any, masked: bool, dq: Array) -> Array:
        k = k_ref[block]
        mask = _visible(mask_spec, queries, ..., keys, block) if masked else None
        scores, d_weights = matmul(q, k, (1, 1)), matmul(d_out, v_ref[block], (1, 1))
        _, d_scores = _softmax_again(
            mask_spec, scores, mask, log_sums[:, None], d_weights - expected[:, None]
        )
        return dq + matmul(d_scores.astype(k.dtype), k)

    dq_ref[...] = _follow(route, size, visit, jnp.zeros(q.shape, jnp.float32)).astype(q.dtype)


def _dkv_kernel(
    mask_spec: MaskSpec, size: int, route: Any, queries: TokenInfo, keys: TokenInfo, *refs: Any
) -> None:
    """Its scores have keys down and queries across, so that no result of a matmul needs transposing."""
    q_ref, d_out_ref, log_sums_ref, expected_ref, k_ref, v_ref, dk_ref, dv_ref = refs
    k, v = k_ref[...], v_ref[...]

    def visit(head: Array, block: Any, masked: bool, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        q, d_out = q_ref[block, head], d_out_ref[block, head]
        mask = _visible(mask_spec, queries, block, keys, ..., keys_down=True) if masked else None
        surprise = matmul(v, d_out, (1, 1)) - expected_ref[head, block][None]
        weights, d_scores = _softmax_again(
            mask_spec, matmul(k, q, (1, 1)), mask, log_sums_ref[head, block][None], surprise
        )
        dk, dv = carry
        return dk + matmul(d_scores.astype(q.dtype), q), dv + matmul(weights.astype(q.dtype), d_out)

    def one_head(head: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return _follow(route, size, functools.partial(visit, head), carry)

    dk, dv = jax.lax.fori_loop(0, q_ref.shape[1], one_head, (jnp.zeros(k.shape, jnp.float32),) * 2)
    dk_ref[...], dv_ref[...] = dk.astype(k.dtype), dv.astype(v.dtype)


def _softmax_again(
    mask_spec: MaskSpec, scores: Array, mask: Array | None, log_sums: Array, surprise: Array
) -> tuple[Array, Array]:
    """The weights, and the gradient of the scores. `surprise` is the weights' gradient less its weighted mean."""
    scores = soft_cap(scores, mask_spec.cap)
    weights = jnp.exp2(scores * _LOG2_E - log_sums)
    weights = weights if mask is None else jnp.where(mask, weights, 0)
    return weights, weights * surprise * (1 - jnp.square(scores / mask_spec.cap) if mask_spec.cap else 1)


def _visible(
    mask_spec: MaskSpec,
    queries: TokenInfo,
    at_queries: Any,
    keys: TokenInfo,
    at_keys: Any,
    keys_down: bool = False,
) -> Array:
    query = TokenInfo(*(jnp.expand_dims(ref[at_queries], 0 if keys_down else 1) for ref in queries))
    key = TokenInfo(*(jnp.expand_dims(ref[at_keys], 1 if keys_down else 0) for ref in keys))
    return mask_spec.in_reach(query.position, key.position) & (query.segment == key.segment)


def _routes(some: Blocks, every: Blocks) -> Int[Array, "batch blocks 4"]:
    """For each program, the span of the blocks that it meets, and within that a span that needs no mask."""
    (start, stop), (clear_start, clear_stop) = span(some), span(every)
    unbroken = every.sum(-1) == clear_stop - clear_start
    return jnp.stack([start, stop, clear_start, jnp.where(unbroken, clear_stop, clear_start)], -1)


def _follow[T](route: Any, size: int, visit: Callable[[Any, bool, T], T], carry: T) -> T:
    start, stop, clear_start, clear_stop = (route[n] for n in range(4))
    clear = clear_stop - clear_start

    def block(number: Array) -> Any:
        return pl.ds(pl.multiple_of(number * size, size), size)

    def masked(turn: Array, carry: T) -> T:
        return visit(block(jnp.where(turn < clear_start, turn, turn + clear)), True, carry)

    carry = jax.lax.fori_loop(clear_start, clear_stop, lambda n, c: visit(block(n), False, c), carry)
    return jax.lax.fori_loop(start, stop - clear, masked, carry)


def _over_queries(
    kernel: Callable[..., None],
    matmuls: int,
    plan: _Plan,
    tiling: Tiling,
    queries: TokenInfo,
    keys: TokenInfo,
    by_query: list[Array],
    by_key: list[Array],
    results: list[Any],
) -> list[Array]:
    (rows, length, heads, width), (held, size) = by_query[0].shape, tiling.block
    last, group = length // held - 1, heads // by_key[0].shape[2]
    # Late queries have the most work, so they start first.
    mine = {
        4: pl.BlockSpec((None, held, None, width), lambda n, head, row: (row, last - n, head, 0)),
        3: pl.BlockSpec((None, None, held), lambda n, head, row: (row, head, last - n)),
    }
    all_keys = pl.BlockSpec(
        (None, by_key[0].shape[1], None, width), lambda _, head, row: (row, 0, jax.lax.div(head, group), 0)
    )
    return triton_call(
        functools.partial(kernel, plan.mask_spec, size),
        plan.gpu,
        tiling,
        flops=matmuls * _matmul_flops(plan, by_query[0], (held, size)),
        grid=(last + 1, heads, rows),
        in_specs=[
            pl.BlockSpec((None, None, 4), lambda n, _, row: (row, last - n, 0)),
            _token_specs(held, lambda n, _, row: (row, last - n)),
            _token_specs(keys.position.shape[1], lambda _, __, row: (row, 0)),
            *(mine[x.ndim] for x in by_query),
            *[all_keys] * len(by_key),
        ],
        out_specs=[mine[x.ndim] for x in results],
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
    )(_routes(*classify(queries, keys, (held, size), plan.mask_spec)), queries, keys, *by_query, *by_key)


def _over_keys(
    plan: _Plan, queries: TokenInfo, keys: TokenInfo, by_query: list[Array], k: Keys, v: Keys
) -> list[Keys]:
    (rows, length, heads, width), (held, size) = by_query[0].shape, plan.backward.block
    group = heads // k.shape[2]
    mine = pl.BlockSpec((None, held, None, width), lambda n, head, row: (row, n, head, 0))
    all_queries = {
        4: pl.BlockSpec((None, length, group, width), lambda _, head, row: (row, 0, head, 0)),
        3: pl.BlockSpec((None, group, length), lambda _, head, row: (row, head, 0)),
    }
    routes = _routes(*(blocks.mT for blocks in classify(queries, keys, (size, held), plan.mask_spec)))
    return triton_call(
        functools.partial(_dkv_kernel, plan.mask_spec, size),
        plan.gpu,
        plan.backward,
        flops=4 * _matmul_flops(plan, by_query[0], (size, held)),
        grid=(k.shape[1] // held, k.shape[2], rows),
        in_specs=[
            pl.BlockSpec((None, None, 4), lambda n, _, row: (row, n, 0)),
            _token_specs(length, lambda _, __, row: (row, 0)),
            _token_specs(held, lambda n, _, row: (row, n)),
            *(all_queries[x.ndim] for x in by_query),
            mine,
            mine,
        ],
        out_specs=[mine, mine],
        out_shape=[jax.ShapeDtypeStruct(k.shape, k.dtype)] * 2,
    )(routes, queries, keys, *by_query, k, v)


def _token_specs(tokens: int, place: Callable[..., Any]) -> Any:
    spec: Any = pl.BlockSpec((None, tokens), place)
    return TokenInfo(spec, spec)


def _matmul_flops(plan: _Plan, q: Queries, shape: tuple[int, int]) -> float:
    rows, _, heads, width = q.shape
    return (
        2 * rows * heads * width * math.prod(shape) * blocks_computed(plan.query_shard, shape, plan.mask_spec)
    )
