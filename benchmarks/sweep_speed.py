"""Wall time of a sweep of six rates on a tiny model, against six `train` commands with the same losses.

python benchmarks/sweep_speed.py [--rates 1e-3 3e-3] [key=value ...]

Each side starts with empty caches of its own, which its later runs then use.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from meshrun.journal import RunFolder

GOAL = 0.5
RATES = ["1e-4", "3e-4", "1e-3", "3e-3", "1e-2", "3e-2"]
TINY = [
    *("model.layers=2", "model.d_model=64", "data.seq_len=64", "data.batch_size=8"),
    *("run.steps=50", "optimizer.warmup_steps=5", "eval.batches=4"),
]


def timed(cache: Path, *words: str) -> tuple[float, str]:
    began, environment = time.monotonic(), os.environ | {"XDG_CACHE_HOME": str(cache)}
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-P", "-m", "meshrun.cli", *words]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.monotonic() - began, done.stdout


def losses(run: str | Path) -> list[float]:
    return [row["loss"] for row in RunFolder(run).metrics()]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--rates", nargs="+", default=RATES)
    args = parser.parse_args()
    keys = ["quickstart", *TINY, *args.overrides]
    with tempfile.TemporaryDirectory() as folder:
        root, over = Path(folder), f"--over=optimizer.lr=[{', '.join(args.rates)}]"
        runs = {float(rate): root / f"train-{rate}" for rate in args.rates}
        apart = sum(
            timed(root / "cache-train", "train", *keys, f"optimizer.lr={rate}", f"run.dir={run}")[0]
            for rate, run in runs.items()
        )
        swept, ranking = timed(root / "cache-sweep", "sweep", *keys, f"run.dir={root}/sweep", over, "--json")
        same = all(
            losses(each["dir"]) == losses(runs[each["overrides"]["optimizer.lr"]])
            for each in json.loads(ranking)
        )
    print(
        f"{len(runs)} train commands: {apart:.1f} s. One sweep: {swept:.1f} s, or {swept / apart:.2f} of that. "
        f"The losses are {'bitwise the same' if same else 'NOT the same'}."
    )
    return same and swept <= GOAL * apart


if __name__ == "__main__":
    sys.exit(not main())
