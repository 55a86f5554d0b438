"""The accelerators that the operating system shows to this process, whether or not JAX can drive them."""

import contextlib
import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path

_GOOGLE = "0x1ae0"
_GPU_FILTERS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def nvidia_gpus() -> list[str]:
    # Slurm's control groups leave other jobs' GPUs in /dev, and deny access to them.
    return [path for path in sorted(glob.glob("/dev/nvidia[0-9]*")) if os.access(path, os.R_OK)]


def amd_gpus() -> list[str]:
    nodes = sorted(glob.glob("/sys/class/kfd/kfd/topology/nodes/*/properties"))
    return [node for node in nodes if re.search(r"^simd_count [1-9]", read(node), re.MULTILINE)]


def has_tpu() -> bool:
    nodes = glob.glob("/dev/accel[0-9]*") + glob.glob("/dev/vfio/[0-9]*")
    return bool(nodes) and _GOOGLE in map(read, glob.glob("/sys/bus/pci/devices/*/vendor"))


def cpu_features() -> list[str]:
    return re.findall(r"^(?:flags|Features).*", read("/proc/cpuinfo"), re.MULTILINE)[:1]


def gpu_view(env: Mapping[str, str], present: list[str]) -> tuple[int, str]:
    """How many GPUs a process sees, and a label that another shares only if it sees the same ones."""
    # The filters alone would not do: inside a control group, every task's first GPU is number 0.
    filters = [env[name] for name in _GPU_FILTERS if name in env]
    counts = [len([gpu for gpu in listed.split(",") if gpu not in ("", "-1")]) for listed in filters]
    return min(counts, default=len(present)) if present else 0, " ".join([*present, *filters])


def tpu_attribute(name: str) -> str:
    """An item of a TPU VM's metadata. Other machines ask nobody."""
    if "TPU_SKIP_MDS_QUERY" in os.environ or not has_tpu():
        return ""
    import urllib.request

    url = f"http://metadata.google.internal/computeMetadata/v1/instance/attributes/{name}"
    request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), without_proxy.open(request, timeout=10) as response:
        return response.read().decode()
    return ""


def read(path: str) -> str:
    """A file of the kernel's, or nothing where it is absent or denied."""
    with contextlib.suppress(OSError):
        return Path(path).read_text().strip()
    return ""
