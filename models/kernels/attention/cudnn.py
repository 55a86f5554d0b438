"""cuDNN's flash attention, for the batches that it can take without a mask of queries x keys.

Its packed layout would need Hopper, and a bound on the documents in a row.
"""

from collections.abc import Callable
from typing import Literal

import jax

from ....sharding.context_parallel import QueryShard
from ..unbatched import unbatched
from .plain import Attended, Keys, MaskSpec, Queries, SegmentIds, Sinks, Values


def cudnn_attention(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: SegmentIds,
    query_shard: QueryShard,
    sinks: Sinks | None,
    mask_spec: MaskSpec,
    *,
    otherwise: Callable[..., Attended],
    interpret: bool,
) -> Attended:
    """Where each of a device's rows is whole, and holds one document."""
    # JAX's call takes no sinks, and only values as wide as the keys.
    ordinary = sinks is None and v.shape == k.shape
    if not ordinary or len(query_shard.indices) > 1 or (mask_spec.window and not mask_spec.causal):
        return otherwise(q, k, v, segment_ids, query_shard, sinks, mask_spec)
    implementation: Literal["xla", "cudnn"] = "xla" if interpret else "cudnn"

    def whole_rows(q: Queries, k: Keys, v: Values) -> Attended:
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

    def either(q: Queries, k: Keys, v: Values, segment_ids: SegmentIds) -> Attended:
        return jax.lax.cond(
            (segment_ids == segment_ids[:, :1]).all(),
            whole_rows,
            lambda *qkv: otherwise(*qkv, segment_ids, query_shard, sinks, mask_spec),
            *(q, k, v),
        )

    return unbatched(either)(q, k, v, segment_ids)
