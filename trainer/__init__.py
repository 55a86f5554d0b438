"""Training. Importing this package doesn't import JAX, so that bad input is refused at once."""

from .run import Stopped, TrainResult, train
from .sampling import sample
from .weight_table import layout

__all__ = ["Stopped", "TrainResult", "layout", "sample", "train"]
