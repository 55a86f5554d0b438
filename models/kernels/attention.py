"""Runs the chosen attention kernel on each device's share of the rows, heads and queries."""

import functools
from collections.abc import Callable

from ...sharding.attention import per_shard
from ..context import Compute
from .cudnn import cudnn_attention
from .plain_attention import Keys, Queries, Rule, Segments, blocked_attention, reference_attention


def attend(q: Queries, k: Keys, v: Keys, segments: Segments, rule: Rule, compute: Compute) -> Queries:
    return per_shard(functools.partial(_kernel(compute), rule=rule), q, k, v, segments)


def _kernel(compute: Compute) -> Callable[..., Queries]:
    # On the CPU an accelerator's kernel is emulated, which tests all that surrounds it.
    interpret = compute.platform == "cpu"
    match compute.attention:
        case "splash":
            from .splash import splash_attention  # Pallas is slow to import.

            return functools.partial(splash_attention, interpret=interpret)
        case "cudnn":
            return functools.partial(cudnn_attention, interpret=interpret)
        case "xla":
            return blocked_attention
        case _:
            return reference_attention
