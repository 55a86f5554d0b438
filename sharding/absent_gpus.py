"""Compiles for NVIDIA GPUs that are not here. XLA needs only a description of the chip, and no driver."""

import importlib.metadata
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.backend import get_compile_options

from ..configs import InputError


class _Gpu(NamedTuple):
    """As the CUDA runtime reports it."""

    kind: str
    capability: int
    cores: int
    ghz: float
    memory: int
    gb_per_s: int
    l2_mib: float
    shared_kib: int


GPUS = {
    "a100": _Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 1.41, 85_100_068_864, 2039, 40, 164),
    "a100-40gb": _Gpu("NVIDIA A100-SXM4-40GB", 8, 108, 1.41, 42_298_834_944, 1555, 40, 164),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", 9, 132, 1.98, 84_942_979_072, 3352, 50, 228),
    "h200": _Gpu("NVIDIA H200", 9, 132, 1.98, 151_397_597_184, 4800, 50, 228),
    "b200": _Gpu("NVIDIA B200", 10, 148, 1.965, 191_502_876_672, 7672, 126.5, 228),
}
# With no chip to time them on, XLA would compile a Triton kernel for each matmul. cuBLAS's calls cost nothing.
# Nor does machine code that never runs need optimising.
_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_disable_gpuasm_optimizations": True}


def absent_gpus(chip: str, nodes: int, each: int) -> list[Any]:
    if not any(
        plugin.name.startswith("xla_cuda") for plugin in importlib.metadata.entry_points(group="jax_plugins")
    ):
        raise InputError("Compiling for GPUs needs their compiler. Install meshrun's `cuda` extra, on Linux.")
    description = _description(GPUS[chip])
    return topologies.get_topology_desc(
        "", "cuda", target_config=description, topology=f"{nodes}x1x{each}"
    ).devices


def compile_for(devices: list[Any], traced: jax.stages.Traced, options: dict[str, Any]) -> tuple[Any, str]:
    """The memory analysis and the text. Such devices know no host memory, so it was traced on an abstract mesh."""
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    settings = get_compile_options(1, len(devices), np.arange(len(devices))[None], _OPTIONS | options)
    listed = jax.sharding.Mesh(np.array(devices), "all")._internal_device_list  # pyright: ignore[reportAttributeAccessIssue]
    executable = devices[0].client.compile(module, listed, settings)
    return executable.get_compiled_memory_stats(), executable.hlo_modules()[0].to_string()


def _description(gpu: _Gpu) -> str:
    """XLA's `GpuTargetConfigProto`."""
    extension = "ACCELERATED_FEATURES" if gpu.capability >= 9 else "NONE"
    return f"""
        platform_name: "CUDA"  device_description_str: "{gpu.kind}"
        gpu_device_info {{
          cuda_compute_capability {{ major: {gpu.capability}  feature_extension: {extension} }}
          core_count: {gpu.cores}  fpus_per_core: {128 if gpu.capability >= 9 else 64}  clock_rate_ghz: {gpu.ghz}
          device_memory_size: {gpu.memory}  memory_bandwidth: {gpu.gb_per_s * 10**9}
          l2_cache_size: {int(gpu.l2_mib * 2**20)}
          shared_memory_per_core: {gpu.shared_kib * 1024}  shared_memory_per_block: 49152
          shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 1024}
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
          name: "{gpu.kind}"  runtime_version: "12.9.0"  driver_version: "12.9.0"  dnn_version: "9.23.0"
          device_interconnect_info {{ active_links: {18 if gpu.capability >= 9 else 12} }}
        }}"""
