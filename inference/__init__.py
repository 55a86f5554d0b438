"""A trained model: generating, scoring and exporting. Importing this package does not import JAX."""

from .loading import load

__all__ = ["load"]
