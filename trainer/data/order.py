"""Where in a source each of its rows starts."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import grain


@dataclass(frozen=True)
class Order:
    """The source is cut into windows, which follow each other without end, in a new shuffle each epoch."""

    ids: int
    """Those that a row can hold: all but a stream's last, which is only a target."""
    window: int
    length: int
    """Of a row. It is the window's, or after a branch to shorter rows a divisor of that."""
    seed: tuple[int, ...]
    shift: int = 0
    """From the rows that the source has given to the place in this order."""

    def start(self, taken: int) -> int:
        """Of the row after so many."""
        place, within = divmod((taken + self.shift) * self.length, self.window)
        return self._windows[place] * self.window + within

    def resized(self, length: int, taken: int) -> Self:
        """For a branch to another length, after so many rows. Shorter ones go on with the same tokens."""
        if self.window % length or self.window > self.ids:
            return self.recut(length, taken)
        place = -(-(taken + self.shift) * self.length // length)
        return replace(self, length=length, shift=place - taken)

    def recut(self, length: int, taken: int) -> Self:
        """The old rows lay all over the source, so new ones cannot avoid them. They begin an epoch of their own."""
        return replace(self, window=length, length=length, seed=(*self.seed, taken), shift=-taken)

    @cached_property
    def _windows(self) -> Any:
        # Grain adds the epoch to the seed, so neighbouring seeds would share their orders.
        seed = int.from_bytes(hashlib.sha256(repr(self.seed).encode()).digest()[:4])
        return grain.MapDataset.range(self.ids // self.window).shuffle(seed).repeat()
