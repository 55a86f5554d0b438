"""A distilled student against the same one trained on the text alone, on the same tokens in the same order.

    python benchmarks/distillation.py tinyshakespeare.txt [--seeds 0 1 2]

The text is data/tinyshakespeare/input.txt of karpathy/char-rnn. Its last tenth is held out from all three models.
"""

import argparse
import tempfile
import time

from meshrun.configs import load_config
from meshrun.trainer import train

TEACHER = "model={family: llama, layers: 3, d_model: 96, heads: 4}"
STUDENT = "model={family: llama, layers: 2, d_model: 64, heads: 4}"


def measure(name: str, steps: int, *keys: str) -> float:
    once = [f"{section}.every={steps}" for section in ("eval", "checkpoint")]
    config = load_config("shakespeare-char", [*keys, f"run.steps={steps}", "optimizer.lr=3e-3", *once])
    start = time.process_time()
    loss = train(config).metrics[-1]["eval_loss"]
    tokens = steps * config.data.tokens_per_step
    print(f"| {name} | {tokens:,} | {loss:.4f} | {time.process_time() - start:.0f} |", flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--teacher-steps", type=int, default=1500)
    parser.add_argument("--student-steps", type=int, default=600)
    args = parser.parse_args()
    print("| model | tokens | held-out loss | CPU seconds |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        data, teacher = [f"data.train={args.text}", f"data.cache={scratch}/cache"], f"{scratch}/teacher"
        measure("teacher", args.teacher_steps, TEACHER, *data, f"run.dir={teacher}")
        tasks, gains = {"text alone": [], "distilled": ["task.name=distill", f"task.teacher={teacher}"]}, []
        for seed in args.seeds:
            keys = [STUDENT, *data, f"run.seed={seed}"]
            alone, distilled = (
                measure(
                    f"{name}, seed {seed}",
                    args.student_steps,
                    *keys,
                    *task,
                    f"run.dir={scratch}/{name}{seed}",
                )
                for name, task in tasks.items()
            )
            gains.append(alone - distilled)
    if min(gains) <= 0:
        raise SystemExit("A distilled student is no better than the one trained on the text alone.")


if __name__ == "__main__":
    main()
