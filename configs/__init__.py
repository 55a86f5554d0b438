"""The typed description of a run. Nothing here imports JAX."""

from .errors import InputError, RunError

__all__ = ["InputError", "RunError"]
