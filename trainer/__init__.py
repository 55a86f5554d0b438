"""Training. Importing this package doesn't import JAX, so that bad input is refused at once."""

from ..inference.loading import sample
from .layout_table import layout
from .run import Stopped, TrainResult, train

__all__ = ["Stopped", "TrainResult", "layout", "sample", "train"]
