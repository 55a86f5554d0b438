"""Training. Importing this package doesn't import JAX, so that bad input is refused at once."""

from .run import Stopped, TrainResult, train

__all__ = ["Stopped", "TrainResult", "train"]
