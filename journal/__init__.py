"""The run folder: its config, checkpoints, metrics and events. Nothing here imports JAX."""

from .folder import RunFolder, find_checkpoint
from .writer import Journal

__all__ = ["Journal", "RunFolder", "find_checkpoint"]
