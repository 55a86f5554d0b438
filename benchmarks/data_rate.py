"""Tokens a second from the token cache to arrays on a device, on one core, with no step to wait for.

    python benchmarks/data_rate.py [--megabytes 200] [key=value ...]

The rows are shuffled and packed, and mixed from two sources. The peer is the least that any loader does: it slices
the same number of rows at random from a mapped file, stacks them and puts them on the device.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
from corpus_scaling import write_corpus

from meshrun.configs import load_config
from meshrun.models.sharded import ShardedModel
from meshrun.trainer.data.loader import TrainBatches, prefetch
from meshrun.trainer.objective import Objective
from meshrun.trainer.plan import plan_run

SHAPES = (8, 256), (4, 512), (8, 1024), (32, 2048), (32, 8192)
TOKENS = 30_000_000


def rate(batches: Iterable[object]) -> float:
    start = time.perf_counter()
    for batch in batches:
        jax.block_until_ready(batch)
    return TOKENS / (time.perf_counter() - start)


def ours(keys: list[str], count: int) -> float:
    plan = plan_run(load_config("quickstart", keys))
    objective = Objective(ShardedModel.on(plan.config, jax.devices()[:1]))
    read = TrainBatches(objective.task, plan.corpus).read
    return rate(prefetch(read, range(count), objective.batch_shapes, plan.config.data))


def bare(file: Path, rows: int, length: int, count: int) -> float:
    stream = np.memmap(file, np.uint16, "r", shape=file.stat().st_size // 2)
    starts = np.random.default_rng(0).integers(len(stream) - length, size=(count, rows))
    return rate(
        jax.device_put(np.stack([stream[i : i + length] for i in each], dtype=np.int32)) for each in starts
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Threads that start later inherit it.
    print("| batch | meshrun, million tokens/s | bare slices | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{name}.jsonl") for name in "ab"]
        for file in files:
            write_corpus(file, args.megabytes * 10**6 // 2)
        sources = ", ".join(f"{{path: {file}, weight: {i}}}" for i, file in enumerate(files, 1))
        keys = [
            f"data.train=[{sources}]",
            "data.eval=null",
            f"data.cache={scratch}",
            f"run.dir={scratch}/run",
        ]
        for rows, length in SHAPES:
            count, shape = TOKENS // (rows * length), [f"data.batch_size={rows}", f"data.seq_len={length}"]
            mine, theirs = ours([*keys, *shape, *args.overrides], count), bare(files[0], rows, length, count)
            print(
                f"| {rows} x {length} | {mine / 1e6:.1f} | {theirs / 1e6:.1f} | {mine / theirs:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
