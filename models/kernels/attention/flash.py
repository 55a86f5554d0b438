"""Flash attention (arXiv:2307.08691) in Pallas, for NVIDIA GPUs from Ampere on.

A program holds one block of queries, or of keys, and loops over just those blocks of the other that it meets.
The backward pass is two kernels, so that nothing is added atomically and every run gives the same bits.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from ....sharding.context_parallel import QueryShard
from ..triton import Gpu, Tiling, matmul, triton_call
from .blocks import (
    Blocks,
    TokenInfo,
    blocks_computed,
    classify,
    filled,
    queries_and_keys,
    sinks_or_masked,
    span,
)
from .plain import MASKED, Attended, Keys, MaskSpec, Queries, SegmentIds, Sinks, Values, soft_cap

_LOG2_E = math.log2(math.e)
_LONGEST_BLOCK, _NARROWEST_PART = 128, 16
# Forward and backward, by the mean bytes in a key and a value: the rows that a program holds, and those of each
# turn of its loop.
_TILINGS = {
    128: (Tiling((128, 64), warps=4, stages=3), Tiling((64, 64), warps=4, stages=3)),
    256: (Tiling((128, 64), warps=8, stages=3), Tiling((128, 64), warps=8, stages=2)),
    # A backward pass that held 128 rows would overflow a B200's tensor memory.
    320: (Tiling((128, 64), warps=8, stages=2), Tiling((64, 32), warps=4, stages=2)),
    512: (Tiling((64, 32), warps=4, stages=3), Tiling((32, 32), warps=4, stages=2)),
    1024: (Tiling((32, 16), warps=4, stages=2), Tiling((16, 16), warps=4, stages=1)),
}

# A block of heads, cut across its width: Triton's arrays have sides that are powers of two.
type _Parts = list[Array]


class _Plan(NamedTuple):
    mask_spec: MaskSpec
    query_shard: QueryShard
    gpu: Gpu
    forward: Tiling
    backward: Tiling


def flash_attention(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: SegmentIds,
    query_shard: QueryShard,
    sinks: Sinks | None,
    mask_spec: MaskSpec,
    *,
    gpu: Gpu,
) -> Attended:
    whole = [filled(filled(x, _LONGEST_BLOCK), sum(_part_widths(x.shape[3])), axis=3) for x in (q, k, v)]
    head_bytes = sum(x.shape[3] for x in whole[1:]) // 2 * q.dtype.itemsize * (1 if gpu.roomy else 2)
    size = min((size for size in _TILINGS if size >= head_bytes), default=max(_TILINGS))
    plan = _Plan(mask_spec, QueryShard(query_shard.indices), gpu, *_TILINGS[size])
    tokens = queries_and_keys(segment_ids, query_shard, _LONGEST_BLOCK)
    out = _attend(plan, *whole, sinks_or_masked(sinks, q.shape[2]), *tokens)
    return out[:, : q.shape[1], :, : v.shape[3]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    plan: _Plan, q: Queries, k: Keys, v: Values, sinks: Sinks, queries: TokenInfo, keys: TokenInfo
) -> Attended:
    return _forward(plan, q, k, v, sinks, queries, keys)[0]


def _forward(
    plan: _Plan, q: Queries, k: Keys, v: Values, sinks: Sinks, queries: TokenInfo, keys: TokenInfo
) -> tuple[Attended, Any]:
    sums = jax.ShapeDtypeStruct((len(q), q.shape[2], q.shape[1]), jnp.float32)
    out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype)
    widths, by_query = k.shape[3] + v.shape[3], [q, sinks]
    results = _over_queries(
        _forward_kernel, widths, plan, plan.forward, queries, keys, by_query, [k, v], [out, sums]
    )
    out, log_sums = checkpoint_name(results, "attention")
    return out, (q, k, v, sinks, queries, keys, out, log_sums)


def _backward(plan: _Plan, kept: Any, d_out: Attended) -> tuple[Queries, Keys, Values, Sinks, None, None]:
    q, k, v, sinks, queries, keys, out, log_sums = kept
    expected = (out.astype(jnp.float32) * d_out).sum(-1).swapaxes(1, 2)
    widths, by_query = 2 * k.shape[3] + v.shape[3], [q, d_out, log_sums, expected]
    (dq,) = _over_queries(_dq_kernel, widths, plan, plan.backward, queries, keys, by_query, [k, v], [q])
    dk, dv = _over_keys(plan, queries, keys, by_query, k, v)
    d_sinks = -(jnp.exp2(sinks[:, None] * _LOG2_E - log_sums) * expected).sum((0, 2))
    return dq, dk, dv, d_sinks, None, None


_attend.defvjp(_forward, _backward)


def _forward_kernel(
    mask_spec: MaskSpec, size: int, route: Any, queries: TokenInfo, keys: TokenInfo, *refs: Any
) -> None:
    q_ref, sink_ref, k_ref, v_ref, out_ref, log_sums_ref = refs
    q = _load(q_ref)

    def visit(block: Any, masked: bool, carry: tuple[_Parts, Array, Array]) -> tuple[_Parts, Array, Array]:
        out, peak, total = carry
        scores = soft_cap(_inner(q, _load(k_ref, block)), mask_spec.cap) * _LOG2_E
        if masked:
            scores = jnp.where(_visible(mask_spec, queries, ..., keys, block), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, fade = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        out = _add_weighted([part * fade[:, None] for part in out], weights, _load(v_ref, block))
        return out, new_peak, total * fade + weights.sum(1)

    ones = jnp.ones(log_sums_ref.shape, jnp.float32)
    out, peak, total = _follow(route, size, visit, (_zeros(out_ref), ones * sink_ref[...] * _LOG2_E, ones))
    _store(out_ref, [part * (1 / total)[:, None] for part in out])
    log_sums_ref[...] = peak + jnp.log2(total)


def _dq_kernel(
    mask_spec: MaskSpec, size: int, route: Any, queries: TokenInfo, keys: TokenInfo, *refs: Any
) -> None:
    q_ref, d_out_ref, log_sums_ref, expected_ref, k_ref, v_ref, dq_ref = refs
    q, d_out, log_sums, expected = _load(q_ref), _load(d_out_ref), log_sums_ref[...], expected_ref[...]

    def visit(block: Any, masked: bool, dq: _Parts) -> _Parts:
        k = _load(k_ref, block)
        mask = _visible(mask_spec, queries, ..., keys, block) if masked else None
        scores, d_weights = _inner(q, k), _inner(d_out, _load(v_ref, block))
        _, d_scores = _softmax_again(
            mask_spec, scores, mask, log_sums[:, None], d_weights - expected[:, None]
        )
        return _add_weighted(dq, d_scores, k)

    _store(dq_ref, _follow(route, size, visit, _zeros(dq_ref)))


def _dkv_kernel(
    mask_spec: MaskSpec, size: int, route: Any, queries: TokenInfo, keys: TokenInfo, *refs: Any
) -> None:
    """Its scores have keys down and queries across, so that no result of a matmul needs transposing."""
    q_ref, d_out_ref, log_sums_ref, expected_ref, k_ref, v_ref, dk_ref, dv_ref = refs
    k, v = _load(k_ref), _load(v_ref)

    def visit(head: Array, block: Any, masked: bool, carry: tuple[_Parts, _Parts]) -> tuple[_Parts, _Parts]:
        q, d_out = _load(q_ref, block, head), _load(d_out_ref, block, head)
        mask = _visible(mask_spec, queries, block, keys, ..., keys_down=True) if masked else None
        surprise = _inner(v, d_out) - expected_ref[head, block][None]
        weights, d_scores = _softmax_again(
            mask_spec, _inner(k, q), mask, log_sums_ref[head, block][None], surprise
        )
        dk, dv = carry
        return _add_weighted(dk, d_scores, q), _add_weighted(dv, weights, d_out)

    def one_head(head: Array, carry: tuple[_Parts, _Parts]) -> tuple[_Parts, _Parts]:
        return _follow(route, size, functools.partial(visit, head), carry)

    dk, dv = jax.lax.fori_loop(0, q_ref.shape[1], one_head, (_zeros(dk_ref), _zeros(dv_ref)))
    _store(dk_ref, dk)
    _store(dv_ref, dv)


def _part_widths(width: int) -> list[int]:
    """One power of two that holds a head, or two where that takes less: 128 and 64 for 192."""
    whole = pl.next_power_of_2(max(width, _NARROWEST_PART))
    rest = pl.next_power_of_2(max(width - whole // 2, _NARROWEST_PART))
    return [whole // 2, rest] if rest < whole // 2 else [whole]


def _columns(ref: Any) -> list[Any]:
    widths = _part_widths(ref.shape[-1])
    return [pl.ds(sum(widths[:n]), width) for n, width in enumerate(widths)]


def _load(ref: Any, rows: Any = slice(None), *head: Array) -> _Parts:
    return [ref[rows, *head, columns] for columns in _columns(ref)]


def _store(ref: Any, parts: _Parts) -> None:
    for columns, part in zip(_columns(ref), parts, strict=True):
        ref[:, columns] = part.astype(ref.dtype)


def _zeros(ref: Any) -> _Parts:
    return [jnp.zeros((ref.shape[0], width), jnp.float32) for width in _part_widths(ref.shape[1])]


def _inner(a: _Parts, b: _Parts) -> Array:
    """Each row of `a` with each row of `b`."""
    return functools.reduce(operator.add, (matmul(x, y, (1, 1)) for x, y in zip(a, b, strict=True)))


def _add_weighted(totals: _Parts, weights: Array, rows: _Parts) -> _Parts:
    weights = weights.astype(rows[0].dtype)
    return [total + matmul(weights, part) for total, part in zip(totals, rows, strict=True)]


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
    widths: int,
    plan: _Plan,
    tiling: Tiling,
    queries: TokenInfo,
    keys: TokenInfo,
    by_query: list[Array],
    by_key: list[Array],
    results: list[Any],
) -> list[Array]:
    (rows, length, heads, _), (held, size) = by_query[0].shape, tiling.block
    last, group = length // held - 1, heads // by_key[0].shape[2]

    def mine(x: Any) -> pl.BlockSpec:
        # Late queries have the most work, so they start first.
        return {
            4: pl.BlockSpec((None, held, None, x.shape[-1]), lambda n, head, row: (row, last - n, head, 0)),
            3: pl.BlockSpec((None, None, held), lambda n, head, row: (row, head, last - n)),
            1: pl.BlockSpec((None,), lambda _, head, __: (head,)),
        }[x.ndim]

    def all_keys(x: Array) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, x.shape[1], None, x.shape[3]), lambda _, head, row: (row, 0, jax.lax.div(head, group), 0)
        )

    return triton_call(
        functools.partial(kernel, plan.mask_spec, size),
        plan.gpu,
        tiling,
        flops=_flops(plan, by_query[0], (held, size), widths),
        grid=(last + 1, heads, rows),
        in_specs=[
            pl.BlockSpec((None, None, 4), lambda n, _, row: (row, last - n, 0)),
            _token_specs(held, lambda n, _, row: (row, last - n)),
            _token_specs(keys.position.shape[1], lambda _, __, row: (row, 0)),
            *map(mine, by_query),
            *map(all_keys, by_key),
        ],
        out_specs=[*map(mine, results)],
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results],
    )(_routes(*classify(queries, keys, (held, size), plan.mask_spec)), queries, keys, *by_query, *by_key)


def _over_keys(
    plan: _Plan, queries: TokenInfo, keys: TokenInfo, by_query: list[Array], k: Keys, v: Values
) -> list[Array]:
    (rows, length, heads, _), (held, size) = by_query[0].shape, plan.backward.block
    group = heads // k.shape[2]
    mine = [
        pl.BlockSpec((None, held, None, x.shape[3]), lambda n, head, row: (row, n, head, 0)) for x in (k, v)
    ]

    def all_queries(x: Array) -> pl.BlockSpec:
        return {
            4: pl.BlockSpec((None, length, group, x.shape[-1]), lambda _, head, row: (row, 0, head, 0)),
            3: pl.BlockSpec((None, group, length), lambda _, head, row: (row, head, 0)),
        }[x.ndim]

    routes = _routes(*(blocks.mT for blocks in classify(queries, keys, (size, held), plan.mask_spec)))
    return triton_call(
        functools.partial(_dkv_kernel, plan.mask_spec, size),
        plan.gpu,
        plan.backward,
        flops=_flops(plan, by_query[0], (size, held), 2 * (k.shape[3] + v.shape[3])),
        grid=(k.shape[1] // held, k.shape[2], rows),
        in_specs=[
            pl.BlockSpec((None, None, 4), lambda n, _, row: (row, n, 0)),
            _token_specs(length, lambda _, __, row: (row, 0)),
            _token_specs(held, lambda n, _, row: (row, n)),
            *map(all_queries, by_query),
            *mine,
        ],
        out_specs=mine,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)],
    )(routes, queries, keys, *by_query, k, v)


def _token_specs(tokens: int, place: Callable[..., Any]) -> Any:
    spec: Any = pl.BlockSpec((None, tokens), place)
    return TokenInfo(spec, spec)


def _flops(plan: _Plan, q: Queries, shape: tuple[int, int], widths: int) -> float:
    """`widths` adds up, over a kernel's matmuls, the width of the heads in each."""
    rows, _, heads, _ = q.shape
    return (
        2
        * rows
        * heads
        * widths
        * math.prod(shape)
        * blocks_computed(plan.query_shard, shape, plan.mask_spec)
    )
