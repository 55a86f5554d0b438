"""Runs the chosen attention kernel on each device's share of the rows, heads and queries."""

import functools
from collections.abc import Callable

from ...sharding.attention import per_shard
from ..context import Compute
from .cudnn import cudnn_attention
from .looped_attention import looped_attention
from .plain_attention import Keys, Queries, Rule, Segments, blocked_attention, reference_attention


def attend(q: Queries, k: Keys, v: Keys, segments: Segments, rule: Rule, compute: Compute) -> Queries:
    kernel = functools.partial(_kernel(compute.attention, compute), rule=rule)
    return per_shard(kernel, q, k, v, segments, compute.balanced)


def _kernel(name: str, compute: Compute) -> Callable[..., Queries]:
    # On the CPU an accelerator's kernel is emulated. Pallas is slow to import, so only its users do.
    interpret = compute.platform == "cpu"
    match name:
        case "splash":
            from .splash import splash_attention

            return functools.partial(splash_attention, interpret=interpret)
        case "pallas":
            from .flash_attention import flash_attention
            from .triton import Gpu

            return functools.partial(flash_attention, gpu=Gpu(compute.capability))
        case "cudnn":
            otherwise = _kernel("xla" if interpret else "pallas", compute)
            return functools.partial(cudnn_attention, otherwise=otherwise, interpret=interpret)
        case "xla":
            return blocked_attention if compute.platform == "cpu" else looped_attention
        case _:
            return reference_attention
