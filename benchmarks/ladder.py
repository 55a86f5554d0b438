"""A ladder of small `speedrun`s forecasts a run of ten times the largest one's FLOPs, which is then trained.

    python benchmarks/ladder.py FOLDER [key=value ...]

It trains on `python-stdlib`, which no run sees twice. The same command resumes it.
"""

import argparse
import json
import math
import subprocess
import sys

from meshrun.configs import load_config
from meshrun.journal import RunFolder
from meshrun.planner.counts import flops_per_token

GOAL = 0.03
# Half the preset's width for each layer, so that two cores get through it.
KEYS = ["scaling.d_model=32", "scaling.head_dim=16", "scaling.batch_multiple=2", "data.seq_len=64"]
DEPTHS, TOKENS, LARGE_DEPTH = [2, 3, 4], [250_000, 500_000, 1_000_000], 6


def meshrun(*words: str) -> str:
    return subprocess.check_output([sys.executable, "-P", "-m", "meshrun.cli", *words], text=True)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    ladder, keys = f"{args.folder}/ladder", [*KEYS, "eval.every=1e9", "log.every=100", *args.overrides]
    meshrun(
        "sweep", "speedrun", *keys, f"run.dir={ladder}", f"--ladder={DEPTHS}", f"--over=run.tokens={TOKENS}"
    )

    def cost(depth: int) -> float:
        config = load_config(f"{ladder}/ladder.yaml", [f"model.layers={depth}"]).sized()
        return flops_per_token(config.model, config.data.seq_len)

    tokens = math.ceil(10 * cost(DEPTHS[-1]) * TOKENS[-1] / cost(LARGE_DEPTH))
    large = [f"{ladder}/ladder.yaml", f"model.layers={LARGE_DEPTH}", f"run.tokens={tokens}"]
    forecast = json.loads(meshrun("forecast", ladder, f"--out={ladder}.html", "--json", "--config", *large))
    low, high = forecast["loss_range"]
    print(
        f"{forecast['parameters']:,.0f} parameters on {forecast['tokens']:,.0f} tokens: "
        f"a forecast of {forecast['loss']:.4f}, from {low:.4f} to {high:.4f}.",
        flush=True,
    )
    meshrun("train", *large)
    loss = RunFolder(f"{ladder}-larger").metrics()[-1]["eval_loss"]
    print(
        f"The run ends at {loss:.4f}. The forecast is off by {(error := forecast['loss'] / loss - 1):+.2%}."
    )
    return abs(error) <= GOAL


if __name__ == "__main__":
    sys.exit(not main())
