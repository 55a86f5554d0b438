"""Wall time for `speedrun` to reach the held-out loss of nanoGPT's CPU recipe with its best rate.

    python benchmarks/speedrun.py python-stdlib tinyshakespeare.txt [--depth 2]

Each time is of a whole command with empty caches, so it has the start, the compile and the evaluation.
A run's schedule depends on its length, so `speedrun` is tried at rising lengths until one gets there.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from meshrun.journal import RunFolder

GOAL = 0.5
SAME = ["data.tokenizer=bytes", "data.seq_len=64", "data.eval=0.02", "eval.every=1e9", "checkpoint.every=1e9"]


def timed(preset: str, corpus: str, *keys: str) -> tuple[float, float]:
    """The held-out loss, and the seconds."""
    with tempfile.TemporaryDirectory() as scratch:
        words = [preset, *SAME, f"data.train={corpus}", f"run.dir={scratch}/run", *keys]
        command, began = [sys.executable, "-P", "-m", "meshrun.cli", "train", *words], time.monotonic()
        done = subprocess.run(
            command, env=os.environ | {"XDG_CACHE_HOME": scratch}, capture_output=True, text=True
        )
        seconds = time.monotonic() - began
        if done.returncode:
            sys.exit(done.stderr)
        loss = RunFolder(f"{scratch}/run").metrics()[-1]["eval_loss"]
    print(f"| {corpus} | {preset} {' '.join(keys)} | {loss:.4f} | {seconds:.1f} |", flush=True)
    return loss, seconds


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpora", nargs="+")
    parser.add_argument("--rates", nargs="+", default=["1e-3", "2e-3", "4e-3"], help="of the GPT-2")
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--tokens", nargs="+", default=["1M", "1.25M", "1.5M", "2M", "2.5M"])
    args = parser.parse_args()
    print("| corpus | run | held-out loss | seconds |\n|---|---|---|---|")
    shares = {}
    for corpus in args.corpora:
        target, theirs = min(timed("shakespeare-char", corpus, f"optimizer.lr={lr}") for lr in args.rates)
        tries = (
            timed("speedrun", corpus, f"model.layers={args.depth}", f"run.tokens={n}") for n in args.tokens
        )
        shares[corpus] = next((seconds / theirs for loss, seconds in tries if loss <= target), None)
    for corpus, share in shares.items():
        print(f"{corpus}: " + (f"{share:.2f} of the GPT-2's time." if share else "the loss was not reached."))
    return all(share and share <= GOAL for share in shares.values())


if __name__ == "__main__":
    sys.exit(not main())
