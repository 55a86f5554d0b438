"""The run folder: its config, checkpoints, metrics and events. Nothing here imports JAX."""

from .folder import Damaged, RunFolder, find_checkpoint
from .writer import Journal

__all__ = ["Damaged", "Journal", "RunFolder", "find_checkpoint"]
