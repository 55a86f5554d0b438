"""The XLA options that overlap communication with compute, for each kind of chip.

They go with the step and not into the environment, so that `meshrun compile` gets the very same ones.
"""

import os
from typing import Any

from ..planner.chips import find_chip

# Not xla_tpu_enable_data_parallel_all_reduce_opt: with it, some small programs never finish compiling.
_TPU = ["xla_enable_async_collective_permute"]
# SparseCores run collectives beside the matmuls. Without these, a reduce-scatter is a blocking all-reduce.
_ON_SPARSE_CORES = [
    f"xla_tpu_enable_sparse_core_collective_offload_{name}"
    for name in (
        "all_gather",
        "2d_all_gather",
        "3d_all_gather",
        "reduce_scatter",
        "nd_reduce_scatter",
        "all_reduce",
    )
]
# v5e has none, and fuses a collective into the matmuls around it. The compiler refuses that on other chips.
_FUSED = [
    "xla_enable_async_all_gather",
    "xla_tpu_enable_async_collective_fusion",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather",
    "xla_tpu_enable_async_collective_fusion_multiple_steps",
    "xla_tpu_overlap_compute_collective_tc",
]
_PLATFORMS = {"tpu": _TPU, "gpu": ["xla_gpu_enable_latency_hiding_scheduler"]}
_NVIDIA = {
    # It gathers a layer's weights during the layer before. Without it, the first gathers of each layer block.
    "optimization_level": "O1",
    # Alone, the keys' and values' weights are so small that the scheduler puts no matmul beside their gather.
    "xla_gpu_all_gather_combine_threshold_bytes": 2**27,
}
# 7x uses its SparseCores unasked.
_CHIPS = {
    "v4": ["xla_enable_async_all_gather"],
    "v5e": _FUSED,
    "v5p": _ON_SPARSE_CORES,
    "v6e": _ON_SPARSE_CORES,
}


def compiler_options(device: Any, devices: int) -> dict[str, Any]:
    """Leaves out any that the user has set in the environment."""
    chip = find_chip(device.device_kind)
    wanted = _PLATFORMS.get(device.platform, []) + _CHIPS.get(chip.name if chip else "", [])
    flags = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")).split()
    users = {flag.lstrip("-").partition("=")[0].removeprefix("no") for flag in flags}
    users |= {"optimization_level"} if "JAX_OPTIMIZATION_LEVEL" in os.environ else set()
    on = "true" if device.platform == "tpu" else True  # Some of libtpu's switches are not booleans.
    options = dict.fromkeys(wanted, on) | (
        _NVIDIA if device.device_kind.startswith(("NVIDIA", "Tesla")) else {}
    )
    return {name: value for name, value in options.items() if name not in users and devices > 1}
