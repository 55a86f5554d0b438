"""Devices to compile for, of chips that are not here. XLA needs only their description, and no driver."""

import importlib.metadata
import importlib.util
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.extend.backend import get_compile_options

from ..common.errors import InputError
from ..common.process import default_environment
from ..runtime.jax_internals import device_list

# libtpu asks a metadata server about its host unless it is told, and lets only one process load it.
_NO_HARDWARE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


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
    executable = devices[0].client.compile(module, device_list(devices), settings)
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


def absent_tpus(chip: str, shape: tuple[int, ...], slices: int) -> list[Any]:
    if not importlib.util.find_spec("libtpu"):
        raise InputError("Compiling for TPUs needs their compiler. Install meshrun's `tpu` extra, on Linux.")
    default_environment(_NO_HARDWARE)
    # A side closes into a ring if it spans a whole flat pod, or if the slice is made of whole cubes.
    wrap = [side == 16 for side in shape] + [False] if len(shape) == 2 else [min(shape) >= 4] * 3
    return topologies.get_topology_desc(
        f"{'tpu7x' if chip == '7x' else chip}:{'x'.join(map(str, shape))}",
        "tpu",
        chip_config_name="megacore" if chip in ("v4", "v5p") else "default",
        chips_per_host_bounds=(min(shape[0], 2), min(shape[1], 2), 1),
        num_slices=slices,
        wrap=wrap,
    ).devices
