"""Reads any rows of any batch directly, with no iterator state, and puts batches on the devices ahead of the step."""

import itertools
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
from .order import Order

# Threads, and batches ahead. A bucket is all waiting; a disk is all Python, where threads only get in the way.
_OF_A_BUCKET, _OF_A_DISK = (4, 16), (1, 2)

# From a batch's number and some of its rows.
type Read = Callable[[int, Sequence[int]], HostBatch]


class TrainBatches:
    def __init__(self, task: Task, corpus: Corpus, skips: Ranges = ()) -> None:
        self._task, self._corpus = task, corpus
        self._data, self._seed = task.config.stored_data.skipping(skips), task.config.run.seed
        self._mixture = Mixture(
            [(steps and self._data.first_row(steps + 1), shares) for steps, shares in self._data.phases()]
        )
        self._sources = [(tokens, self._order(n, tokens)) for n, tokens in enumerate(corpus.train.values())]

    def read(self, batch: int, rows: Iterable[int]) -> HostBatch:
        """Batch 0 is what step 1 sees."""
        first = self._data.first_row(batch + 1)
        infos = [ExampleInfo(self._corpus.tokenizer, first + row, self._seed) for row in rows]
        requests = [self._row(info.number) for info in infos]
        return self._task.collate([wait() for wait in requests], infos)

    def source(self, batch: int, row: int) -> str:
        return list(self._corpus.train)[self._mixture[self._data.first_row(batch + 1) + row][0]]

    def _row(self, number: int) -> Callable[[], np.ndarray]:
        source, taken = self._mixture[number]
        tokens, order = self._sources[source]
        return _window(tokens, order.start(taken), self._data.seq_len, self._corpus.width)

    def _order(self, source: int, tokens: Tokens) -> Order:
        """As it is since the last branch to another length."""
        data, width, stretches = self._data, self._corpus.width, self._data.stretches()
        length = width or stretches[0].seq_len
        order = Order(len(tokens) - (0 if width else 1), length, length, (self._seed, source))
        for before, after in itertools.pairwise(stretches):
            if after.seq_len != before.seq_len and self._corpus.packed:
                taken = self._mixture.taken(data.first_row(before.stop) + before.batch_size)[source]
                order = order.recut(width, taken) if width else order.resized(after.seq_len, taken)
        return order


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
        seq_len, width = self._data.seq_len, self._corpus.width
        requests = [_window(self._tokens, each.number * (width or seq_len), seq_len, width) for each in infos]
        return self._task.collate([wait() for wait in requests], infos)


def _window(tokens: Tokens, start: int, seq_len: int, width: int) -> Callable[[], np.ndarray]:
    """A stored row, or `seq_len` tokens of a stream and the last one's target."""
    stop = min(start + (width or seq_len + 1), len(tokens))
    return tokens.request(start, stop) if start < stop else lambda: np.zeros(width, np.int32)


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
