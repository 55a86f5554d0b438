"""cuDNN's flash attention, for the batches that it can take without a mask of queries x keys.

Its packed layout would need Hopper, and a bound on the documents in a row.
"""

from collections.abc import Callable
from typing import Literal

import jax

from ....sharding.context_parallel import QueryShard
from ..unbatched import unbatched
from .plain import Keys, MaskSpec, Queries, SegmentIds


def cudnn_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    segment_ids: SegmentIds,
    query_shard: QueryShard,
    mask_spec: MaskSpec,
    *,
    otherwise: Callable[..., Queries],
    interpret: bool,
) -> Queries:
    """Where each of a device's rows is whole, and holds one document."""
    if len(query_shard.indices) > 1 or (mask_spec.window and not mask_spec.causal):
        return otherwise(q, k, v, segment_ids, query_shard, mask_spec)
    implementation: Literal["xla", "cudnn"] = "xla" if interpret else "cudnn"

    def whole_rows(q: Queries, k: Keys, v: Keys) -> Queries:
        window = (mask_spec.window - 1, 0) if mask_spec.window else None
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            scale=1.0,
            is_causal=mask_spec.causal,
            local_window_size=window,
            implementation=implementation,
        )

    def either(q: Queries, k: Keys, v: Keys, segment_ids: SegmentIds) -> Queries:
        return jax.lax.cond(
            (segment_ids == segment_ids[:, :1]).all(),
            whole_rows,
            lambda *qkv: otherwise(*qkv, segment_ids, query_shard, mask_spec),
            *(q, k, v),
        )

    return unbatched(either)(q, k, v, segment_ids)
