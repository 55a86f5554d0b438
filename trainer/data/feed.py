"""Puts batches on the devices ahead of the step. Each host reads only the rows that its devices hold."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grain
import jax
import numpy as np

from ...configs.data import DataConfig
from ...configs.paths import is_remote
from ..tasks import Batch, Rows

_AHEAD = 2
# A read from a bucket is all waiting; one from a disk is all Python, where threads only get in the way.
_AHEAD_OF_A_BUCKET = 16


@contextmanager
def feed(
    read: Callable[[int, Sequence[int]], Rows], batches: range, like: Batch, data: DataConfig
) -> Iterator[Iterator[Batch]]:
    example = next(iter(like.values()))
    held = example.sharding.addressable_devices_indices_map(example.shape).values()
    rows = sorted({row for index in held for row in range(example.shape[0])[index[0]]})

    def place(local: np.ndarray, whole: jax.ShapeDtypeStruct) -> jax.Array:
        """As `make_array_from_process_local_data` would, in a quarter of its time."""

        def shard(index: Any) -> np.ndarray:
            start, stop, _ = index[0].indices(whole.shape[0])
            return local[bisect_left(rows, start) : bisect_left(rows, stop), *index[1:]]

        return jax.make_array_from_callback(whole.shape, whole.sharding, shard)

    def load(batch: int) -> Batch:
        local = read(batch, rows)
        return {name: place(local[name], whole) for name, whole in like.items()}

    threads, ahead = (_AHEAD_OF_A_BUCKET, _AHEAD_OF_A_BUCKET) if is_remote(data.cache or "") else (1, _AHEAD)
    dataset = grain.MapDataset.range(batches.start, batches.stop).map(load)
    iterator = iter(dataset.to_iter_dataset(grain.ReadOptions(threads, ahead)))
    try:
        yield iterator
    finally:
        iterator.close()
