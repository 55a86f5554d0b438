"""Puts batches on the devices ahead of the step. Each host reads only the rows that its devices hold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import grain
import jax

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

    def load(batch: int) -> Batch:
        local = read(batch, rows)
        return {
            n: jax.make_array_from_process_local_data(x.sharding, local[n], x.shape) for n, x in like.items()
        }

    threads, ahead = (_AHEAD_OF_A_BUCKET, _AHEAD_OF_A_BUCKET) if is_remote(data.cache or "") else (1, _AHEAD)
    dataset = grain.MapDataset.range(batches.start, batches.stop).map(load)
    iterator = iter(dataset.to_iter_dataset(grain.ReadOptions(threads, ahead)))
    try:
        yield iterator
    finally:
        iterator.close()
