"""Settings that JAX and XLA read once, at their start. The user's own always win."""

import glob
import os

# XLA's CPU compiler crashes on bfloat16 collectives in this pass.
_CPU_FLAGS = ["--xla_disable_hlo_passes=all-reduce-promotion"]


def simulate_cpu_devices(count: int) -> None:
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(count))


def configure_jax() -> None:
    if not glob.glob("/dev/accel[0-9]*") and not glob.glob("/dev/vfio/[0-9]*"):
        # With libtpu installed but no TPU, JAX would wait for a metadata server that isn't there.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        _add_flags("XLA_FLAGS", _CPU_FLAGS)


def _add_flags(variable: str, flags: list[str]) -> None:
    present = os.environ.get(variable, "").split()
    named = {flag.partition("=")[0] for flag in present}
    os.environ[variable] = " ".join([flag for flag in flags if flag.partition("=")[0] not in named] + present)
