"""A source as training sees it: one flat stream of token ids."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from jaxtyping import Int32

type Ids = Int32[np.ndarray, " tokens"]


def digest_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class Tokens(ABC):
    """Documents end to end, each followed by the tokenizer's `eos_id`. Safe to share between threads."""

    digest: str
    """Stands for the ids alone: where the files lie, and how they are split or compressed, plays no part."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def request(self, start: int, stop: int) -> Callable[[], Ids]:
        """Starts a `read`, and gives a function that waits for it. A bucket answers many at once."""

    def read(self, start: int, stop: int) -> Ids:
        """The ids in `[start, stop)`, in a new array. Like a slice, it ends early where the stream does."""
        return self.request(start, stop)()


class Excerpt(Tokens):
    """A stretch of another stream."""

    def __init__(self, whole: Tokens, start: int, stop: int) -> None:
        self._whole, self._start, self._stop = whole, start, stop
        self.digest = digest_of(whole.digest, start, stop)

    def __len__(self) -> int:
        return self._stop - self._start

    def request(self, start: int, stop: int) -> Callable[[], Ids]:
        start, stop, _ = slice(start, stop).indices(len(self))
        return self._whole.request(self._start + start, self._start + stop)


class EveryNth(Tokens):
    """`held` of another stream's rows, evenly spread, or all the others. Labelled files are often sorted."""

    def __init__(self, whole: Tokens, width: int, held: int, those: bool) -> None:
        self._whole, self._width, self._those = whole, width, those
        self._all = len(whole) // width
        self._rows = held if those else self._all - held
        self.digest = digest_of(whole.digest, held, those)

    def __len__(self) -> int:
        return self._rows * self._width

    def request(self, start: int, stop: int) -> Callable[[], Ids]:
        """One row."""
        row = start // self._width
        # Two Beatty sequences, which between them take every row once.
        place = ((row + 1) * self._all - 1) // self._rows if self._those else row * self._all // self._rows
        return self._whole.request(place * self._width, (place + 1) * self._width)


class Synthetic(Tokens):
    """One document of uniform random ids, each computed from its position."""

    def __init__(self, seed: str, length: int, vocab_size: int, eos_id: int) -> None:
        self._length, self._eos_id = length, eos_id
        self._choices = vocab_size - (eos_id < vocab_size)
        self._seed = np.uint64(int(digest_of(seed)[:16], 16))
        self.digest = digest_of(seed, length, vocab_size, eos_id)

    def __len__(self) -> int:
        return self._length

    def request(self, start: int, stop: int) -> Callable[[], Ids]:
        start, stop, _ = slice(start, stop).indices(self._length)
        # SplitMix64. NumPy's generators promise no stable output across versions, and a resume needs it.
        bits = np.arange(start, stop, dtype=np.uint64) * 0x9E3779B97F4A7C15 + self._seed
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        ids = ((bits ^ (bits >> 31)) % self._choices).astype(np.int32)
        return lambda: ids + (ids >= self._eos_id)
