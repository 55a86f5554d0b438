"""Whether reward alone teaches a task: the preset `grpo-digits` with three seeds, on prompts that it never saw.

python benchmarks/grpo_digits.py [--seeds 0 1 2] [key=value ...]
"""

import argparse
import sys
import tempfile
import time

from meshrun.configs import load_config
from meshrun.configs.presets.digits import prompts
from meshrun.inference import load
from meshrun.trainer import train

GOAL = 0.9


def exact(seed: int, overrides: list[str]) -> float:
    """The share of greedy completions that are the answer, and then stop."""
    with tempfile.TemporaryDirectory() as folder:
        config = load_config(
            "grpo-digits", [f"run.dir={folder}", f"run.seed={seed}", "log.every=1", *overrides]
        )
        began, metrics = time.monotonic(), train(config).metrics
        seconds, held_out = time.monotonic() - began, prompts()[-round(1000 * config.data.held_out) :]
        completions = load(folder).generate(
            [each["prompt"] for each in held_out], max_tokens=4, temperature=0
        )
    right = sum(ours.text == each["answer"] for ours, each in zip(completions, held_out, strict=True))
    first, last = metrics[0]["reward/exact_match"], metrics[-1]["eval_reward/exact_match"]
    print(
        f"Seed {seed}: {first:.1%} of the first step's samples are exact. After {seconds:.0f} s, on {len(held_out)} "
        f"held-out prompts: {last:.1%} of samples, and {right / len(held_out):.1%} of greedy completions.",
        flush=True,
    )
    return right / len(held_out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    sys.exit(min(exact(seed, args.overrides) for seed in args.seeds) <= GOAL)
