"""Runs the chosen attention kernel on each device's share of the rows, heads and queries."""

import functools
from collections.abc import Callable

from ....sharding.context_parallel import per_shard
from ...context import ComputeOptions
from .cudnn import cudnn_attention
from .looped import looped_attention
from .plain import (
    Attended,
    Keys,
    MaskSpec,
    Queries,
    SegmentIds,
    Sinks,
    Values,
    blocked_attention,
    reference_attention,
)


def attend(
    q: Queries,
    k: Keys,
    v: Values,
    segment_ids: SegmentIds,
    mask_spec: MaskSpec,
    compute: ComputeOptions,
    sinks: Sinks | None = None,
) -> Attended:
    kernel = functools.partial(_kernel(compute.attention, compute), mask_spec=mask_spec)
    return per_shard(kernel, q, k, v, segment_ids, compute.balanced, sinks)


def _kernel(name: str, compute: ComputeOptions) -> Callable[..., Attended]:
    # On the CPU an accelerator's kernel is emulated. Pallas is slow to import, so only its users do.
    interpret = compute.platform == "cpu"
    match name:
        case "splash":
            from .splash import splash_attention

            return functools.partial(splash_attention, interpret=interpret)
        case "pallas":
            from ..triton import Gpu
            from .flash import flash_attention

            return functools.partial(flash_attention, gpu=Gpu(compute.capability))
        case "cudnn":
            otherwise = _kernel("xla" if interpret else "pallas", compute)
            return functools.partial(cudnn_attention, otherwise=otherwise, interpret=interpret)
        case "xla":
            return blocked_attention if compute.platform == "cpu" else looped_attention
        case _:
            return reference_attention
