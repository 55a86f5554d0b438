"""Runs the chosen attention kernel on each device's share of the rows and heads."""

from ...sharding.attention import per_shard
from .plain_attention import Keys, Queries, Segments, blocked_attention, reference_attention

KERNELS = {"reference": reference_attention, "xla": blocked_attention}


def attend(q: Queries, k: Keys, v: Keys, segments: Segments, kernel: str) -> Queries:
    return per_shard(KERNELS[kernel], q, k, v, segments)
