"""A source as training sees it: one flat stream of token ids."""

import hashlib
import json
from typing import Protocol

import numpy as np
from jaxtyping import Int32

type Ids = Int32[np.ndarray, " tokens"]


def digest_of(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class Tokens(Protocol):
    """Documents end to end, each followed by the tokenizer's `eos_id`. Safe to share between threads."""

    digest: str
    """Stands for the ids alone: where the files lie, and how they are split or compressed, plays no part."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> Ids:
        """The ids in `[start, stop)`, in a new array. Like a slice, it ends early where the stream does."""
        ...


class Excerpt:
    """A stretch of another stream."""

    def __init__(self, whole: Tokens, start: int, stop: int) -> None:
        self._whole, self._start, self._stop = whole, start, stop
        self.digest = digest_of(whole.digest, start, stop)

    def __len__(self) -> int:
        return self._stop - self._start

    def read(self, start: int, stop: int) -> Ids:
        start, stop, _ = slice(start, stop).indices(len(self))
        return self._whole.read(self._start + start, self._start + stop)


class EveryNth:
    """`held` of another stream's rows, evenly spread, or all the others. Labelled files are often sorted."""

    def __init__(self, whole: Tokens, width: int, held: int, those: bool) -> None:
        self._whole, self._width, self._those = whole, width, those
        self._all = len(whole) // width
        self._rows = held if those else self._all - held
        self.digest = digest_of(whole.digest, held, those)

    def __len__(self) -> int:
        return self._rows * self._width

    def read(self, start: int, stop: int) -> Ids:
        """One row."""
        row = start // self._width
        # Two Beatty sequences, which between them take every row once.
        place = ((row + 1) * self._all - 1) // self._rows if self._those else row * self._all // self._rows
        return self._whole.read(place * self._width, (place + 1) * self._width)


class Synthetic:
    """One document of uniform random ids, each computed from its position."""

    def __init__(self, seed: str, length: int, vocab_size: int, eos_id: int) -> None:
        self._length, self._eos_id = length, eos_id
        self._choices = vocab_size - (eos_id < vocab_size)
        self._seed = np.uint64(int(digest_of(seed)[:16], 16))
        self.digest = digest_of(seed, length, vocab_size, eos_id)

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, stop: int) -> Ids:
        start, stop, _ = slice(start, stop).indices(self._length)
        # SplitMix64. NumPy's generators promise no stable output across versions, and a resume needs it.
        bits = np.arange(start, stop, dtype=np.uint64) * 0x9E3779B97F4A7C15 + self._seed
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        ids = ((bits ^ (bits >> 31)) % self._choices).astype(np.int32)
        return ids + (ids >= self._eos_id)
