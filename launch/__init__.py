"""Starts and restarts a job's processes. Nothing here imports JAX."""

import pkgutil

from .launcher import Launcher

LAUNCHERS = {
    "local": "local:Local",
    "ssh": "ssh.launcher:Ssh",
    "slurm": "slurm.launcher:Slurm",
    "k8s": "k8s.launcher:Kubernetes",
    "tpu": "tpu.launcher:Tpu",
}


def launcher_class(name: str) -> type[Launcher]:
    return pkgutil.resolve_name(f"{__name__}.{LAUNCHERS[name]}")
