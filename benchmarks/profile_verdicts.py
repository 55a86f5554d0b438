"""Runs that are bound on purpose by one thing each, and whether `meshrun profile` names it. For an idle CPU."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

SLOW_TASK = """
import time
from meshrun.trainer.tasks import Pretrain

class SlowToRead(Pretrain):
    def example(self, row, draw):
        time.sleep(0.03)
        return super().example(row, draw)
"""
TINY = ["model={layers: 2, d_model: 32, heads: 4}", "data={train: synthetic, seq_len: 16}", "run.steps=6"]
CASES = {
    "compute": [
        "model={layers: 1, d_model: 1024, mlp_dim: 2048}",
        "data.batch_size=64",
        "recovery.check_every=4",
    ],
    "memory": ["model={layers: 1, d_model: 512, mlp_dim: 4096}", "data.batch_size=1", "data.seq_len=2"],
    "communication": ["mesh={fsdp: 2, tensor: 4}", "--cpu-devices=8"],
    "input": ["task.name=slow:SlowToRead"],
}


def profile(keys: list[str]) -> dict:
    meshrun = [sys.executable, "-P", "-m", "meshrun.cli"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "slow.py").write_text(SLOW_TASK)
        train = [*meshrun, "train", *TINY, "log={every: 6, profile: [3, 5]}", "run.dir=run", *keys]
        subprocess.run(train, cwd=folder, check=True, capture_output=True)
        return json.loads(subprocess.check_output([*meshrun, "profile", "run", "--json"], cwd=folder))


def main() -> int:
    wrong = 0
    for expected, keys in CASES.items():
        found = profile(keys)
        print(f"meant to be bound by {expected}, found {found['bound']}: {found['shares']}")
        wrong += found["bound"] != expected
    return wrong


if __name__ == "__main__":
    sys.exit(main())
