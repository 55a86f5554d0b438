"""The typed description of a run. Nothing here imports JAX."""

from ..common.errors import InputError, RunError
from .loading import load_config
from .schema import RunConfig

__all__ = ["InputError", "RunConfig", "RunError", "load_config"]
