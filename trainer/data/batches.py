"""Any rows of any batch, read directly. There is no iterator state."""

import hashlib
from collections.abc import Iterable, Sequence

import grain
import numpy as np

from ...configs.data import DataConfig
from ...corpus import Corpus, Tokens
from .mixture import Mixture
from .packing import pack

type Rows = dict[str, np.ndarray]


class TrainBatches:
    def __init__(self, data: DataConfig, corpus: Corpus, seed: int) -> None:
        self._data, self._eos_id, self._labels = data, corpus.tokenizer.eos_id, list(corpus.train)
        self._mixture = Mixture(
            [(steps and self._first_row(steps), shares) for steps, shares in data.phases()]
        )
        epochs = [
            _epochs(tokens, data.seq_len, _hash(seed, i)) for i, tokens in enumerate(corpus.train.values())
        ]
        self._windows = grain.MapDataset.select_from_datasets(epochs, self._mixture)

    def read(self, batch: int, rows: Iterable[int]) -> Rows:
        """Batch 0 is what step 1 sees."""
        first = self._first_row(batch)
        windows: list = [self._windows[first + row] for row in rows]
        return pack(windows, self._data.seq_len, self._eos_id)

    def source(self, batch: int, row: int) -> str:
        return self._labels[self._mixture[self._first_row(batch) + row][0]]

    def _first_row(self, steps_done: int) -> int:
        return (self._data.batch_at(steps_done + 1) - 1) * self._data.batch_size


class EvalBatches:
    """Every token of a set once, in order. The last row and the last batch are padded."""

    def __init__(self, data: DataConfig, tokens: Tokens, eos_id: int) -> None:
        self._data, self._tokens, self._eos_id = data, tokens, eos_id

    def __len__(self) -> int:
        return -(-(len(self._tokens) - 1) // self._data.tokens_per_step)

    def read(self, batch: int, rows: Sequence[int]) -> Rows:
        first, seq_len = batch * self._data.batch_size, self._data.seq_len
        return pack([_window(self._tokens, first + row, seq_len) for row in rows], seq_len, self._eos_id)


def _epochs(tokens: Tokens, seq_len: int, seed: int) -> grain.MapDataset:
    """A source's windows without end, in a new order each epoch."""
    order = grain.MapDataset.range((len(tokens) - 1) // seq_len).shuffle(seed).repeat()
    return order.map(lambda row: _window(tokens, row, seq_len))


def _window(tokens: Tokens, row: int, seq_len: int) -> np.ndarray:
    start = row * seq_len
    stop = min(start + seq_len + 1, len(tokens))
    return tokens.read(start, stop) if start < stop else np.zeros(0, np.int32)


def _hash(*numbers: int) -> int:
    # Grain adds the epoch to the seed, so neighbouring seeds would share their orders.
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4])
