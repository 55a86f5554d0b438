"""Starts and restarts a job's processes. Nothing here imports JAX."""

from .job import Job, Restart, RestartPolicy
from .local import run_local

__all__ = ["Job", "Restart", "RestartPolicy", "run_local"]
