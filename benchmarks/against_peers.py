"""Step time, time to the first step and peak memory of `meshrun train`, as ratios to peers run back to back.

    python benchmarks/against_peers.py PEER_RUNNER [--peers maxtext] [--shapes S M] [--rounds 3] [key=value ...]

`PEER_RUNNER PEER SHAPE` must train a Llama of that shape, print `first_step_s=` and `peak_rss_mb=`, and end with
its median step in seconds. Both sides are timed from outside, by when each step's line arrives. meshrun runs in
float32 with an empty compile cache, again with that cache, and in bfloat16. A trainer's share of XLA's rate is the
model's FLOPs, with causal attention as half, over those of a float32 product of two 4,096 x 4,096 matrices.
"""

import argparse
import itertools
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from meshrun.configs import load_config
from meshrun.planner.counts import flops_per_token

SHAPES = {
    "S": (
        "model={layers: 4, d_model: 256, heads: 4, kv_heads: 4, mlp_dim: 768, vocab_size: 8192}",
        "data={train: synthetic, seq_len: 256, batch_size: 8}",
        "run.steps=12",
    ),
    "M": (
        "model={layers: 6, d_model: 512, heads: 8, kv_heads: 4, mlp_dim: 1536, vocab_size: 32768}",
        "data={train: synthetic, seq_len: 512, batch_size: 4}",
        "run.steps=8",
    ),
}

# In a process of its own, whose threads are gone when the trainers run.
PRODUCT = """
import statistics, timeit, jax
x, product = jax.random.normal(jax.random.key(0), (4096, 4096)), jax.jit(jax.numpy.matmul)
print(2 * 4096**3 / statistics.median(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=7)))
"""
ON_THE_CPU = os.environ | {"JAX_PLATFORMS": "cpu"}


class Figures(NamedTuple):
    step_seconds: float
    first_step_seconds: float
    peak_mb: float


def ours(overrides: list[str], cache: str) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        keys = ["step.precision=f32", "log.every=1", f"run.dir={scratch}/run", *overrides]
        command = [Path(sys.executable).with_name("meshrun"), "train", *keys]
        environment, start = ON_THE_CPU | {"XDG_CACHE_HOME": cache}, time.monotonic()
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)
        arrivals = [time.monotonic() - start for line in process.stderr if line.startswith("step ")]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"meshrun train {' '.join(keys)} failed")
    steady = [later - earlier for earlier, later in itertools.pairwise(arrivals)][2:-1]
    return Figures(statistics.median(steady), arrivals[0], usage.ru_maxrss / 1024)


def theirs(runner: str, peer: str, shape: str) -> Figures:
    output = subprocess.run([runner, peer, shape], stdout=subprocess.PIPE, text=True, check=True).stdout
    named = dict(re.findall(r"(\w+)=([\d.]+)", output))
    return Figures(float(output.split()[-1]), float(named["first_step_s"]), float(named["peak_rss_mb"]))


def one_round(shape: str, args: argparse.Namespace) -> tuple[float, dict[str, Figures]]:
    """XLA's FLOP/s, and each trainer's figures."""
    rate = float(subprocess.check_output([sys.executable, "-c", PRODUCT], env=ON_THE_CPU))
    with tempfile.TemporaryDirectory() as cache:
        runs = {"meshrun": [], "meshrun, warm": [], "meshrun, bf16": ["step.precision=bf16"]}
        figures = {name: ours([*SHAPES[shape], *args.overrides, *keys], cache) for name, keys in runs.items()}
    return rate, figures | {peer: theirs(args.runner, peer, shape) for peer in args.peers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runner", metavar="PEER_RUNNER")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--peers", nargs="*", default=["maxtext"])
    parser.add_argument("--shapes", nargs="+", default=list(SHAPES), choices=SHAPES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    columns = (
        "step, s",
        "first step, s",
        "peak MB",
        "of XLA's rate",
        "our speed",
        "our warm start",
        "our memory",
    )
    print(f"| shape | trainer | {' | '.join(columns)} |\n{'|---' * 9}|")
    for shape in args.shapes:
        rates, rounds = zip(*(one_round(shape, args) for _ in range(args.rounds)), strict=True)
        medians = {
            name: Figures(*map(statistics.median, zip(*(each[name] for each in rounds), strict=True)))
            for name in rounds[0]
        }
        config, rate = load_config("quickstart", SHAPES[shape]), statistics.median(rates)
        ideal = flops_per_token(config.model, config.data.seq_len) * config.data.tokens_per_step / rate
        print(f"| {shape} | matmuls at {rate / 1e9:.0f} GFLOP/s | {ideal:.3f} |{' |' * 6}")
        mine, warm = medians["meshrun"], medians["meshrun, warm"]
        for name, (step, first, peak) in medians.items():
            ratios = (
                ideal / step,
                step / mine.step_seconds,
                warm.first_step_seconds / first,
                mine.peak_mb / peak,
            )
            cells = [shape, name, f"{step:.3f}", f"{first:.1f}", f"{peak:.0f}", *(f"{r:.2f}" for r in ratios)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
