"""Which blocks of the scores a fused attention kernel may skip, and which need no mask."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ....sharding.context_parallel import QueryShard
from .plain import MASKED, MaskSpec, SegmentIds, Sinks

# Segments for the rows that fill up a last block. They differ, so such a query sees nothing.
_FILLER_QUERY, _FILLER_KEY = -1, -2

type Blocks = Bool[Array, "batch query_blocks key_blocks"]


class TokenInfo(NamedTuple):
    """All that the mask depends on, for the queries or the keys of each row."""

    position: Int[Array, "batch tokens"]
    """In the row, not in the document."""
    segment: Int[Array, "batch tokens"]

    def filled(self, multiple: int, segment: int) -> Self:
        padding = [(0, 0), (0, -self.position.shape[1] % multiple)]
        return type(self)(
            jnp.pad(self.position, padding, mode="edge"),
            jnp.pad(self.segment, padding, constant_values=segment),
        )


def queries_and_keys(
    segment_ids: SegmentIds, query_shard: QueryShard, multiple: int = 1
) -> tuple[TokenInfo, TokenInfo]:
    segment_ids = segment_ids.astype(jnp.int32)
    keys = TokenInfo(jnp.broadcast_to(jnp.arange(segment_ids.shape[1]), segment_ids.shape), segment_ids)
    queries = TokenInfo(*(jnp.take(each, query_shard.mine, axis=1, mode="clip") for each in keys))
    return queries.filled(multiple, _FILLER_QUERY), keys.filled(multiple, _FILLER_KEY)


def filled(x: Array, multiple: int, axis: int = 1) -> Array:
    return jnp.pad(x, [(0, -side % multiple if n == axis else 0) for n, side in enumerate(x.shape)])


def sinks_or_masked(sinks: Sinks | None, heads: int) -> Float[Array, " heads"]:
    """An online softmax starts as if it had seen one key, the sink. A masked one fades to exactly nothing."""
    return jnp.full(heads, MASKED, jnp.float32) if sinks is None else sinks.astype(jnp.float32)


def classify(
    queries: TokenInfo, keys: TokenInfo, shape: tuple[int, int], mask_spec: MaskSpec
) -> tuple[Blocks, Blocks]:
    """The blocks in which a query may see a key, and those in which every query sees every key."""
    some, every = _in_reach(queries.position, keys.position, shape, mask_spec)
    # Padding is segment 0 and comes last. Unsigned, one less is the largest, so a row's segments only rise.
    ids = ((tokens.segment - 1).astype(jnp.uint32) for tokens in (queries, keys))
    (first_query, last_query), (first_key, last_key) = _ends(*ids, shape=shape)
    return (
        some & (first_query <= last_key) & (first_key <= last_query),
        every & (first_query == last_key) & (first_key == last_query),
    )


def span(blocks: Bool[Array, "*rows blocks"]) -> tuple[Int[Array, "*rows"], Int[Array, "*rows"]]:
    """From the first that is set to just past the last. It is empty where none is."""
    place = jnp.arange(blocks.shape[-1])
    stop = jnp.where(blocks, place + 1, 0).max(-1)
    return jnp.where(blocks, place, stop[..., None]).min(-1), stop


def blocks_computed(query_shard: QueryShard, shape: tuple[int, int], mask_spec: MaskSpec) -> float:
    """By the average shard, for one head of a row that holds one document."""
    sides = zip((query_shard.indices, np.arange(query_shard.indices.size)[None]), shape, strict=True)
    queries, keys = (np.pad(side, [(0, 0), (0, -side.shape[1] % size)], "edge") for side, size in sides)
    return float(_in_reach(queries, keys, shape, mask_spec)[0].sum((1, 2)).mean())


def _in_reach(queries: Any, keys: Any, shape: tuple[int, int], mask_spec: MaskSpec) -> tuple[Any, Any]:
    (first_query, last_query), (first_key, last_key) = _ends(queries, keys, shape=shape)
    nearest, farthest = first_query - last_key, last_query - first_key
    limit = np.iinfo(np.int32).max
    least, most = 0 if mask_spec.causal else -limit, mask_spec.window or limit
    return (farthest >= least) & (nearest < most), (nearest >= least) & (farthest < most)


def _ends(*sides: Any, shape: tuple[int, int]) -> list[tuple[Any, Any]]:
    """The least and the greatest in each block, with queries down and keys across."""
    queries, keys = (side.reshape(len(side), -1, size) for side, size in zip(sides, shape, strict=True))
    return [(blocks.min(-1), blocks.max(-1)) for blocks in (queries[:, :, None], keys[:, None])]
