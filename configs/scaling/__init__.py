"""A config that derives its width, length, batch and rate from its depth."""

from .reference import Scaling
from .rule import DECIDES, Tree, scaled

__all__ = ["DECIDES", "Scaling", "Tree", "scaled"]
