"""Whether all hosts run the same software, and whether JAX drives their accelerators."""

import importlib.metadata
import os
import re
import socket
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ...runtime import hardware, hosts

_LIBRARIES = re.compile(
    r"meshrun|jax(lib|-.*)?|libtpu.*|nvidia-nccl.*|flax|optax|orbax-checkpoint|grain|numpy"
)


@dataclass(frozen=True)
class Process:
    process: int
    host: str
    versions: dict[str, str]

    def __str__(self) -> str:
        return f"{self.host} (process {self.process})"


def survey() -> list[Process]:
    return [Process(*row) for row in hosts.gather((hosts.number(), socket.gethostname(), _versions()))]


def mismatches(processes: list[Process]) -> Iterator[str]:
    for library in sorted(set().union(*(process.versions for process in processes))):
        users = defaultdict(list)
        for process in processes:
            users[process.versions.get(library, "none")].append(process)
        if len(users) > 1:
            found = "; ".join(
                f"{version} on {first}" + (f" and {len(others)} more" if others else "")
                for version, (first, *others) in users.items()
            )
            yield f"{library} differs between hosts: {found}. Install one version everywhere."


def idle_accelerator(platform: str) -> Iterator[str]:
    if platform != "cpu" or "JAX_NUM_CPU_DEVICES" in os.environ:  # Simulated devices were asked for.
        return
    for present, name, extra in (
        (hardware.nvidia_gpus(), "an NVIDIA GPU", "cuda"),
        (hardware.amd_gpus(), "an AMD GPU", "rocm"),
        (hardware.has_tpu(), "a TPU", "tpu"),
    ):
        if present:
            unset = ", and unset JAX_PLATFORMS" if os.environ.get("JAX_PLATFORMS") == "cpu" else ""
            yield f"{socket.gethostname()} has {name}, but JAX runs on the CPU. Install meshrun[{extra}]{unset}."


def _versions() -> dict[str, str]:
    versions = {"python": f"{sys.version_info.major}.{sys.version_info.minor}"}
    for package in importlib.metadata.distributions():
        if _LIBRARIES.fullmatch(name := (package.name or "").lower().replace("_", "-")):
            versions.setdefault(name, package.version)  # The first on the path is the one imported.
    for driver in ("nvidia", "amdgpu"):
        if version := hardware.read(f"/sys/module/{driver}/version"):
            versions[f"{driver} driver"] = version
    return versions
