"""Arithmetic on a metric over time."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

BUCKETS = 1000  # More than a chart is wide in pixels.


class Curve(NamedTuple):
    x: Array
    """Rising."""
    y: Array

    def thinned(self) -> "Curve":
        """Keeps the ends, and the lowest and highest point of each stretch, so that every spike still shows."""
        if len(self.x) <= 2 * BUCKETS:
            return self
        # Stretches of equal width, not count, as `log.every` may change on the way.
        edges = np.searchsorted(self.x, np.linspace(self.x[0], self.x[-1], BUCKETS, endpoint=False))
        kept = {0, len(self.x) - 1}
        for start, end in itertools.pairwise(np.unique([0, *edges, len(self.x)])):
            kept |= {start + self.y[start:end].argmin(), start + self.y[start:end].argmax()}
        return Curve(self.x[sorted(kept)], self.y[sorted(kept)])

    def smoothed(self, window: int) -> "Curve":
        """The mean of the points in the `window` steps up to each. It never looks ahead, and so never flatters."""
        ends = np.arange(1, len(self.x) + 1)
        starts = np.searchsorted(self.x, self.x - window, side="right")
        # A difference of running sums would lose every later value to one spike of 1e30.
        sums = np.add.reduceat(np.append(self.y, [0]), np.column_stack([starts, ends]).ravel())[::2]
        return Curve(self.x, sums / (ends - starts))
