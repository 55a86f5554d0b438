"""A stream of tokens that lies in parts of several objects."""

import bisect
import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ..tokens import Ids, Tokens
from .store import Store


class Run(NamedTuple):
    """Ids that follow one another in one object."""

    store: Store
    key: str
    byte: int
    dtype: np.dtype
    length: int


class Extents(Tokens):
    largest = 0
    """Of the token ids, as far as it is known."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self._starts = [0, *itertools.accumulate(lengths)]
        self.counts = Counter[str]()

    def __len__(self) -> int:
        return self._starts[-1]

    def request(self, start: int, stop: int) -> Callable[[], Ids]:
        start, stop, _ = slice(start, stop).indices(len(self))
        parts, position = [], start
        while position < stop:
            extent = self._extent_at(position)
            run = self._locate(extent, position - self._starts[extent])
            count = min(run.length, min(stop, self._starts[extent + 1]) - position)
            parts.append(
                (extent, run, count, run.store.request(run.key, run.byte, count * run.dtype.itemsize))
            )
            position += count

        def wait() -> Ids:
            ids, filled = np.empty(position - start, np.int32), 0
            for extent, run, count, data in parts:
                try:
                    ids[filled : filled + count] = np.frombuffer(data(), run.dtype, count)
                except (OSError, ValueError) as error:
                    raise run.store.lost(error, lambda extent=extent: self._mend(extent)) from None
                filled += count
            return ids

        return wait

    def _extent_at(self, position: int) -> int:
        return bisect.bisect_right(self._starts, position) - 1

    @abstractmethod
    def _locate(self, extent: int, offset: int) -> Run: ...

    def _mend(self, extent: int) -> str:
        return "Restore it from a copy."
