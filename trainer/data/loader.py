"""Reads any rows of any batch directly, with no iterator state, and puts batches on the devices ahead of the step."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

import grain
import jax
import numpy as np

from ...common.paths import is_remote
from ...configs.data import DataConfig, Ranges
from ...corpus import Corpus, Tokens
from ...corpus.tokens import Excerpt
from ..tasks import ExampleInfo, HostBatch, Task
from ..tasks.task import Batch
from .mixture import Mixture

# Threads, and batches ahead. A bucket is all waiting; a disk is all Python, where threads only get in the way.
_OF_A_BUCKET, _OF_A_DISK = (4, 16), (1, 2)

# From a batch's number and some of its rows.
type Read = Callable[[int, Sequence[int]], HostBatch]


class TrainBatches:
    def __init__(self, task: Task, corpus: Corpus, skips: Ranges = ()) -> None:
        self._task, self._corpus = task, corpus
        self._data, self._seed = task.config.stored_data.skipping(skips), task.config.run.seed
        self._mixture = Mixture(
            [(steps and self._first_row(steps), shares) for steps, shares in self._data.phases()]
        )
        self._sources = [
            (tokens, self._order(tokens, _hash(self._seed, i)))
            for i, tokens in enumerate(corpus.train.values())
        ]

    def read(self, batch: int, rows: Iterable[int]) -> HostBatch:
        """Batch 0 is what step 1 sees."""
        first = self._first_row(batch)
        infos = [ExampleInfo(self._corpus.tokenizer, first + row, self._seed) for row in rows]
        requests = [self._row(info.number) for info in infos]
        return self._task.collate([wait() for wait in requests], infos)

    def source(self, batch: int, row: int) -> str:
        return list(self._corpus.train)[self._mixture[self._first_row(batch) + row][0]]

    def _first_row(self, steps_done: int) -> int:
        return self._data.first_row(steps_done + 1)

    def _row(self, number: int) -> Callable[[], np.ndarray]:
        source, taken = self._mixture[number]
        tokens, order = self._sources[source]
        return _window(tokens, order[taken], self._data.seq_len, self._corpus.width)

    def _order(self, tokens: Tokens, seed: int) -> Any:
        """The numbers of a source's rows without end, in a new order each epoch."""
        seq_len, width = self._data.seq_len, self._corpus.width
        rows = len(tokens) // width if width else (len(tokens) - 1) // seq_len
        return grain.MapDataset.range(rows).shuffle(seed).repeat()


class EvalBatches:
    """A set once, in order, as far as `eval` allows. The last row and the last batch are padded."""

    def __init__(self, task: Task, corpus: Corpus, name: str) -> None:
        self._task, self._data, self._corpus = task, task.config.stored_data, corpus
        self._tokens = Excerpt(corpus.eval[name], 0, corpus.evaluated(name, task.config))

    def __len__(self) -> int:
        data, width = self._data, self._corpus.width
        inputs = len(self._tokens) - (0 if width else 1)  # A stream's last token is only a target.
        return -(-inputs // (data.largest_batch * (width or data.seq_len)))

    def read(self, batch: int, rows: Sequence[int]) -> HostBatch:
        infos = [ExampleInfo(self._corpus.tokenizer, batch * self._data.largest_batch + row) for row in rows]
        requests = [
            _window(self._tokens, each.number, self._data.seq_len, self._corpus.width) for each in infos
        ]
        return self._task.collate([wait() for wait in requests], infos)


def _window(tokens: Tokens, row: int, seq_len: int, width: int) -> Callable[[], np.ndarray]:
    """A stored row, or `seq_len` tokens of a stream and the last one's target."""
    start = row * (width or seq_len)
    stop = min(start + (width or seq_len + 1), len(tokens))
    return tokens.request(start, stop) if start < stop else lambda: np.zeros(width, np.int32)


def _hash(*numbers: int) -> int:
    # Grain adds the epoch to the seed, so neighbouring seeds would share their orders.
    return int.from_bytes(hashlib.sha256(repr(numbers).encode()).digest()[:4])


def prefetch(read: Read, batches: range, like: Batch, data: DataConfig) -> Generator[Batch]:
    """Each host reads only the rows that its devices hold."""
    example = next(iter(like.values()))
    held = example.sharding.addressable_devices_indices_map(example.shape).values()
    rows = sorted({row for index in held for row in range(example.shape[0])[index[0]]})
    return read_ahead(lambda batch: placed(read(batch, rows), rows, like), batches, data)


def placed(local: HostBatch, rows: Sequence[int], like: Batch) -> Batch:
    """As `make_array_from_process_local_data` would, in a quarter of its time. `local` has those rows."""

    def place(local: np.ndarray, whole: jax.ShapeDtypeStruct) -> jax.Array:
        def shard(index: Any) -> np.ndarray:
            start, stop, _ = index[0].indices(whole.shape[0])
            return local[bisect_left(rows, start) : bisect_left(rows, stop), *index[1:]]

        return jax.make_array_from_callback(whole.shape, whole.sharding, shard)

    return {name: place(local[name], whole) for name, whole in like.items()}


def read_ahead[T](load: Callable[[int], T], batches: range, data: DataConfig) -> Generator[T]:
    places = data.cache or "", *(source.path for source in data.train_sources)
    threads, ahead = _OF_A_BUCKET if any(map(is_remote, places)) else _OF_A_DISK
    dataset = grain.MapDataset.range(batches.start, batches.stop).map(load)
    iterator = iter(dataset.to_iter_dataset(grain.ReadOptions(threads, ahead)))
    try:
        yield from iterator
    finally:
        iterator.close()
