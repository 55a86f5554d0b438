"""Settings that JAX and XLA read once, at their start. The user's own always win."""

import os
import sys

from ..common.errors import RunError
from ..common.process import default_environment, on_return, set_environment
from . import hardware

# XLA's CPU compiler crashes on bfloat16 collectives in this pass.
_CPU_FLAGS = ["--xla_disable_hlo_passes=all-reduce-promotion"]
# With libtpu installed but no TPU, JAX would wait for a metadata server that isn't there, and then complain.
_NO_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
# A compiled program holds the paths of its sources, which differ between hosts whose homes do. Collectives of
# programs that differ never meet, and the first step would hang.
_SOURCE_ROOTS = r"^.*/(code|site-packages|dist-packages|python3[.0-9]*)/"


def simulate_cpu_devices(count: int | None) -> None:
    if count:
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(count))


def configure_jax() -> None:
    if not hardware.has_tpu():
        default_environment(_NO_TPU)
    if on_the_cpu():
        add_xla_flags(_CPU_FLAGS)
    else:
        if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX would leave a quarter of a GPU's memory unused.
            default_environment({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"})
        # XLA would stop pinning at 64 GB, which is Adam's state for 8B parameters. It takes only what it needs.
        host_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
        default_environment({"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": str(max(host_gib, 64))})
    default_option("jax_hlo_source_file_canonicalization_regex", _SOURCE_ROOTS)


def on_the_cpu() -> bool:
    if platforms := os.environ.get("JAX_PLATFORMS"):
        return platforms == "cpu"
    return not (hardware.has_tpu() or hardware.nvidia_gpus() or hardware.amd_gpus())


def default_option(name: str, value: str) -> None:
    """For an option of JAX that is None by default. JAX need not be imported yet."""
    if jax := sys.modules.get("jax"):
        if not getattr(jax.config, name):
            set_option(name, value)
    elif name.upper() not in os.environ:
        set_environment({name.upper(): value})
        on_return(lambda: "jax" in sys.modules and sys.modules["jax"].config.update(name, None))


def set_option(name: str, value: str | None) -> None:
    import jax

    on_return(jax.config.update, name, getattr(jax.config, name))
    jax.config.update(name, value)


def add_xla_flags(flags: list[str]) -> None:
    present = os.environ.get("XLA_FLAGS", "").split()
    named = {flag.partition("=")[0] for flag in present}
    added = [flag for flag in flags if flag.partition("=")[0] not in named]
    set_environment({"XLA_FLAGS": " ".join(added + present)})


def require_accelerators() -> None:
    """Where JAX cannot drive them it falls back to the CPU, and a job would crawl on beside what it has rented."""
    if os.environ.get("MESHRUN_ACCELERATORS") == "1" and os.environ.get("JAX_PLATFORMS") != "cpu":
        import jax

        if jax.default_backend() == "cpu":
            raise RunError(
                f"The job was launched for accelerators, but on {os.uname().nodename} JAX finds only the CPU. "
                "Install the hosts' extra of meshrun (cuda, rocm or tpu), and check the driver with `launch --doctor`. "
                "To train on the CPU all the same, set JAX_PLATFORMS=cpu."
            )


def accelerators_go_unused(platform: str) -> bool:
    present = hardware.has_tpu() or hardware.nvidia_gpus() or hardware.amd_gpus()
    return platform == "cpu" and bool(present or os.environ.get("MESHRUN_ACCELERATORS") == "1")
