"""JAX's Splash attention, for TPUs. Each row tells it which blocks to skip, so also those between documents."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import SplashAttentionKernel
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo
from jaxtyping import Array, Bool, Int

from ....runtime.annotations import stating_flops
from ....sharding.context_parallel import QueryShard
from .blocks import TokenInfo, blocks_computed, classify, queries_and_keys
from .plain import MASKED, Attended, Keys, MaskSpec, Queries, SegmentIds, Sinks, Values

_LANES = 128
# What MaxText's tuned runs and Tokamax use. With heads of up to 256 bytes, they fit 16 MiB of vector memory.
# Wider heads get blocks of fewer rows, and no more bytes.
_LARGEST_BLOCK, _LARGEST_INNER, _HEAD_BYTES = 1024, 512, 256
# The fused backward pass computes the scores once, not twice, but holds a dq for each block of keys.
_MOST_FUSED_BLOCKS = 8


def splash_attention(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: SegmentIds,
    query_shard: QueryShard,
    sinks: Sinks | None,
    mask_spec: MaskSpec,
    *,
    interpret: bool,
) -> Attended:
    _, length, heads, _ = q.shape
    # A block must lie within one of the two parts that a shard may have of a row.
    part = length if len(query_shard.indices) == 1 else length // 2
    head_bytes = max(pl.next_power_of_2(max(k.shape[3], v.shape[3])) * q.dtype.itemsize, _HEAD_BYTES)
    size = _largest_divisor(part, max(_LARGEST_BLOCK * _HEAD_BYTES // head_bytes, _LANES))
    inner, fused = _largest_divisor(size, _LARGEST_INNER), k.shape[1] <= _MOST_FUSED_BLOCKS * size
    dq_blocks = (None, None) if fused else (size, size)
    blocks = splash.BlockSizes(size, size, inner, size, size, inner, *dq_blocks, use_fused_bwd_kernel=fused)

    def one_row(q: Array, k: Array, v: Array, queries: TokenInfo, keys: TokenInfo, needed: Array) -> Array:
        by_query = _mask_info(needed, _next_needed(needed), queries)
        kernel = SplashAttentionKernel(
            by_query,
            None if fused else by_query,
            _mask_info(needed, _next_needed(needed.T).T, queries),
            is_mqa=False,
            block_sizes=blocks,
            save_residuals=False,
            mask_value=MASKED,
            attn_logits_soft_cap=mask_spec.cap,
            residual_checkpoint_name="attention",
            mask_function=mask_spec.in_reach,
            interpret=interpret,
        )
        return kernel(q, k, v, splash.SegmentIds(queries.segment, keys.segment), sinks)  # pyright: ignore[reportReturnType]

    queries, keys = queries_and_keys(segment_ids, query_shard)
    needed, _ = classify(queries, keys, (size, size), mask_spec)
    # With more rows than one, Pallas loops over them, and each turn is a call of the kernel.
    scores = heads * size**2 * blocks_computed(query_shard, (size, size), mask_spec)
    with_keys, with_values = 2 * scores * k.shape[3], 2 * scores * v.shape[3]
    with (
        stating_flops(with_keys + with_values),
        stating_flops(2 * with_keys + with_values, "_dq"),
        stating_flops((3 if fused else 2) * with_keys + 2 * with_values, "_dkv"),
    ):
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        return jax.vmap(one_row)(q, k, v, queries, keys, needed).swapaxes(1, 2)


def _largest_divisor(length: int, most: int) -> int:
    return max(size for size in range(_LANES, most + 1, _LANES) if length % size == 0)


def _mask_info(
    needed: Bool[Array, "queries keys"], fetch: Int[Array, "queries keys"], queries: TokenInfo
) -> MaskInfo:
    return MaskInfo(
        data_next=fetch[None].astype(jnp.int16),
        mask_next=None,
        block_mask=needed[None].astype(jnp.int8),
        partial_mask_blocks=None,
        q_sequence=queries.position,  # pyright: ignore[reportArgumentType]
    )


def _next_needed(needed: Bool[Array, "outer inner"]) -> Int[Array, "outer inner"]:
    """The block to fetch at each point of the grid. A skipped point names a needed one, so it costs no fetch."""
    place = jnp.arange(needed.shape[1])
    last = jnp.where(needed, place, 0).max(1, keepdims=True)
    return jax.lax.cummin(jnp.where(needed, place, last), axis=1, reverse=True)
