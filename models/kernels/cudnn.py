"""cuDNN's flash attention, for the batches that it can take without a mask of queries x keys.

Its packed layout would need Hopper, and a bound on the documents in a row.
"""

from collections.abc import Callable
from typing import Literal

import jax

from ...sharding.attention import Share
from .plain_attention import Keys, Queries, Rule, Segments
from .unbatched import unbatched


def cudnn_attention(
    q: Queries,
    k: Keys,
    v: Keys,
    segments: Segments,
    share: Share,
    rule: Rule,
    *,
    otherwise: Callable[..., Queries],
    interpret: bool,
) -> Queries:
    """Where each of a device's rows is whole, and holds one document."""
    if len(share.indices) > 1 or (rule.window and not rule.causal):
        return otherwise(q, k, v, segments, share, rule)
    implementation: Literal["xla", "cudnn"] = "xla" if interpret else "cudnn"

    def whole_rows(q: Queries, k: Keys, v: Keys) -> Queries:
        window = (rule.window - 1, 0) if rule.window else None
        return jax.nn.dot_product_attention(
            q, k, v, scale=1.0, is_causal=rule.causal, local_window_size=window, implementation=implementation
        )

    def either(q: Queries, k: Keys, v: Keys, segments: Segments) -> Queries:
        return jax.lax.cond(
            (segments == segments[:, :1]).all(),
            whole_rows,
            lambda *qkv: otherwise(*qkv, segments, share, rule),
            *(q, k, v),
        )

    return unbatched(either)(q, k, v, segments)
