"""cuDNN's flash attention, for NVIDIA GPUs from Ampere on.

Documents go in as a mask. cuDNN's packed layout would need Hopper, and a bound on the documents in a row.
"""

from typing import Literal

import jax

from ...sharding.attention import Share
from .plain_attention import Keys, Mask, Queries, Rule, Segments, visible
from .unbatched import unbatched


def cudnn_attention(
    q: Queries, k: Keys, v: Keys, segments: Segments, share: Share, rule: Rule, *, interpret: bool
) -> Queries:
    # cuDNN skips hidden blocks only if query i is token i.
    causal, window = rule.causal and len(share.indices) == 1, rule.window
    implementation: Literal["xla", "cudnn"] = "xla" if interpret else "cudnn"

    def kernel(q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
        return jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=mask[:, None],
            scale=1.0,
            is_causal=causal,
            local_window_size=(window - 1, 0) if window and causal else None,
            implementation=implementation,
        )

    return unbatched(kernel)(q, k, v, visible(segments, share.mine, slice(None), Rule() if causal else rule))
