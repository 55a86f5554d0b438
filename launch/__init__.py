"""Starts and restarts a job's processes. Nothing here imports JAX."""

import importlib

from .launcher import Launcher

LAUNCHERS = {"local": "Local", "ssh": "Ssh", "slurm": "Slurm", "k8s": "Kubernetes", "tpu": "Tpu"}


def launcher_class(name: str) -> type[Launcher]:
    return getattr(importlib.import_module(f".{name}", __name__), LAUNCHERS[name])
