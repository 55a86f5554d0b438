"""Any rows of any batch, read directly. There is no iterator state."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grain
import numpy as np

from ...configs.paths import is_remote
from ...corpus import Corpus, Tokens
from ..tasks import Draw, Rows, Task
from .mixture import Mixture

_ROWS_AT_ONCE = 16


class TrainBatches:
    def __init__(self, task: Task, corpus: Corpus) -> None:
        self._task, self._corpus = task, corpus
        self._data, self._seed = task.config.data, task.config.run.seed
        self._mixture = Mixture(
            [(steps and self._first_row(steps), shares) for steps, shares in self._data.phases()]
        )
        self._sources = [
            (tokens, self._order(tokens, _hash(self._seed, i)))
            for i, tokens in enumerate(corpus.train.values())
        ]

    def read(self, batch: int, rows: Iterable[int]) -> Rows:
        """Batch 0 is what step 1 sees."""
        first = self._first_row(batch)
        draws = [Draw(self._corpus.tokenizer, first + row, self._seed) for row in rows]
        numbers = [draw.number for draw in draws]
        if not is_remote(self._data.cache or ""):
            return self._task.collate([*map(self._row, numbers)], draws)
        with ThreadPoolExecutor(_ROWS_AT_ONCE) as pool:  # Each row is a round trip to the bucket.
            return self._task.collate([*pool.map(self._row, numbers)], draws)

    def source(self, batch: int, row: int) -> str:
        return list(self._corpus.train)[self._mixture[self._first_row(batch) + row][0]]

    def _first_row(self, steps_done: int) -> int:
        return (self._data.batch_at(steps_done + 1) - 1) * self._data.batch_size

    def _row(self, number: int) -> np.ndarray:
        source, taken = self._mixture[number]
        tokens, order = self._sources[source]
        return _window(tokens, order[taken], self._data.seq_len, self._corpus.width)

    def _order(self, tokens: Tokens, seed: int) -> Any:
        """The numbers of a source's rows without end, in a new order each epoch."""
        seq_len, width = self._data.seq_len, self._corpus.width
        rows = len(tokens) // width if width else (len(tokens) - 1) // seq_len
        return grain.MapDataset.range(rows).shuffle(seed).repeat()


class EvalBatches:
    """All of a set once, in order. The last row and the last batch are padded."""

    def __init__(self, task: Task, corpus: Corpus, name: str) -> None:
        self._task, self._data, self._corpus, self._tokens = task, task.config.data, corpus, corpus.eval[name]

    def __len__(self) -> int:
        data, width = self._data, self._corpus.width
        return -(-(len(self._tokens) - (not width)) // (data.batch_size * (width or data.seq_len)))

    def read(self, batch: int, rows: Sequence[int]) -> Rows:
        draws = [Draw(self._corpus.tokenizer, batch * self._data.batch_size + row) for row in rows]
        windows = [
            _window(self._tokens, each.number, self._data.seq_len, self._corpus.width) for each in draws
        ]
        return self._task.collate(windows, draws)


def _window(tokens: Tokens, row: int, seq_len: int, width: int) -> np.ndarray:
    """A stored row, or `seq_len` tokens of a stream and the last one's target."""
    start = row * (width or seq_len)
    stop = min(start + (width or seq_len + 1), len(tokens))
    return tokens.read(start, stop) if start < stop else np.zeros(width, np.int32)


def _hash(*numbers: int) -> int:
    # Grain adds the epoch to the seed, so neighbouring seeds would share their orders.
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4])
