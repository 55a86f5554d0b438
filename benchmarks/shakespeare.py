"""Held-out loss and wall time of the `shakespeare-char` preset, from the command to its exit.

    python benchmarks/shakespeare.py tinyshakespeare.txt [--precisions f32 bf16]

The text is data/tinyshakespeare/input.txt of karpathy/char-rnn.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(text: str, precision: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        keys = [f"data.train={text}", f"data.cache={scratch}/cache", f"run.dir={scratch}/run"]
        command = [Path(sys.executable).with_name("meshrun"), "train", "shakespeare-char", *keys]
        start = time.monotonic()
        done = subprocess.run([*command, f"step.precision={precision}"], stderr=subprocess.PIPE, text=True)
        seconds = time.monotonic() - start
        if done.returncode:
            sys.exit(done.stderr)
        last = Path(scratch, "run/metrics.jsonl").read_text().splitlines()[-1]
    return json.loads(last)["eval_loss"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--precisions", nargs="+", default=["f32"])
    args = parser.parse_args()
    print("| precision | held-out loss | against the first | seconds |\n|---|---|---|---|")
    first = None
    for precision in args.precisions:
        loss, seconds = measure(args.text, precision)
        first = first or loss
        print(f"| {precision} | {loss:.4f} | {loss / first - 1:+.2%} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
