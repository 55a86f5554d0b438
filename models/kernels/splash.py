"""JAX's Splash attention, for TPUs. It skips the blocks that the causal mask and the window hide."""

import math
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from ...sharding.attention import Share
from .plain_attention import Keys, Queries, Rule, Segments

_LARGEST_BLOCK = 1024


def splash_attention(
    q: Queries, k: Keys, v: Keys, segments: Segments, share: Share, rule: Rule, *, interpret: bool
) -> Queries:
    shards, queries = share.indices.shape
    # A block must lie within one of the two parts that a shard has of a row.
    part = queries if shards == 1 else queries // 2
    size = math.gcd(part, _LARGEST_BLOCK if q.shape[-1] * q.dtype.itemsize <= 256 else _LARGEST_BLOCK // 2)
    inner = min(size, 512)
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([_Mask(share.indices.ravel(), rule)] * q.shape[2]),
        block_sizes=splash.BlockSizes(size, size, inner, size, size, inner, size, size),
        head_shards=1,
        q_seq_shards=shards,
        residual_checkpoint_name="product",
        attn_logits_soft_cap=rule.cap,
        interpret=interpret,
    )

    def my_part(table: Any) -> Any:
        axis = 0 if table.ndim == 1 else 1
        rows = table.shape[axis] // shards
        return jax.lax.dynamic_slice_in_dim(table, share.shard * rows, rows, axis)

    ids = splash.SegmentIds(q=segments[:, share.mine], kv=segments)
    mine = jax.vmap(jax.tree.map(my_part, kernel))
    return mine(*(x.swapaxes(1, 2) for x in (q, k, v)), ids).swapaxes(1, 2)


class _Mask(splash.Mask):
    """A rule, for queries in any order. The kernel calls `mask_function` on blocks that are partly hidden."""

    def __init__(self, order: np.ndarray, rule: Rule) -> None:
        self.q_sequence, self.rule = order, rule

    def mask_function(self, query: Any, key: Any) -> Any:
        return self.rule.in_reach(query, key)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.q_sequence), len(self.q_sequence)

    def __getitem__(self, idx: tuple[slice, slice]) -> np.ndarray:
        queries, keys = self.q_sequence[idx[0]], np.arange(*idx[1].indices(self.shape[1]), dtype=np.int32)
        # Splash only asks whether a block has any or all entries set. At 128k tokens, filling them takes minutes.
        nearest, farthest = queries.min() - keys[-1], queries.max() - keys[0]
        window, causal = self.rule.window, self.rule.causal
        if (causal and farthest < 0) or (window and nearest >= window):
            return np.zeros((1, 1), bool)
        if not (causal or window or keys[0]):  # Splash cannot shard a mask that has no partial block.
            return np.eye(2, dtype=bool)
        if (nearest >= 0 or not causal) and not (window and farthest >= window):
            return np.ones((1, 1), bool)
        return self.mask_function(queries[:, None], keys)
