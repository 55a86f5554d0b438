"""Stored tokens. docs/data.md describes the formats."""

from .store import CacheLost

__all__ = ["CacheLost"]
