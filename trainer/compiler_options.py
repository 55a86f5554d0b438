"""The XLA options that overlap communication with compute, for each kind of chip.

They go with the step and not into the environment, so that `meshrun compile` gets the very same ones.
"""

import os
from typing import Any

from ..planner.chips import find_chip

# Chips without SparseCores overlap a collective by fusing it into the products around it.
_FUSED_COLLECTIVES = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}
_TPU = {
    "xla_enable_async_collective_permute": "true",
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_GPU = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_pipelined_all_gather": True,
    "xla_gpu_enable_pipelined_all_reduce": True,
    "xla_gpu_enable_pipelined_reduce_scatter": True,
}


def compiler_options(device: Any, devices: int) -> dict[str, Any]:
    """Leaves out any that the user has set in `XLA_FLAGS` or `LIBTPU_INIT_ARGS`."""
    options: dict[str, Any] = {"tpu": _TPU, "gpu": _GPU}.get(device.platform, {}) if devices > 1 else {}
    chip = find_chip(device.device_kind)
    if options and chip and chip.name in ("v4", "v5e", "v5p", "v6e"):
        options = options | _FUSED_COLLECTIVES
    flags = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")).split()
    theirs = {flag.lstrip("-").partition("=")[0].removeprefix("no") for flag in flags}
    return {name: value for name, value in options.items() if name not in theirs}
