"""How evenly a bias alone spreads real text over a DeepSeek's experts, in each layer.

    python benchmarks/expert_balance.py TEXT_FILE [--steps 300]

It trains with and without the bias, never with a balancing loss, and counts the tokens of held-out text.
"""

import argparse
import tempfile

import jax
import numpy as np

from meshrun.configs import load_config
from meshrun.inference.source import open_model
from meshrun.inference.weights import load_weights, model_here
from meshrun.models.layers.routers import BalancingBias
from meshrun.trainer import train
from meshrun.trainer.objective import Objective
from meshrun.trainer.tasks.language_modelling import pack

MODEL = (
    "model={family: deepseek_v3, layers: 4, d_model: 96, heads: 4, mlp_dim: 48, experts: 16, experts_per_token: 2, "
    "expert_groups: 4, groups_per_token: 2, balance_loss: 0}"
)
ROWS, LENGTH, BATCHES = 16, 128, 8


def busiest_experts(text: str, steps: int, *overrides: str) -> np.ndarray:
    """For each layer, as a multiple of an even share."""
    with tempfile.TemporaryDirectory() as run:
        data = [f"data.train={text}", "data.eval=0.1", f"data.batch_size={ROWS}", f"data.seq_len={LENGTH}"]
        train(load_config("quickstart", [MODEL, *data, f"run.steps={steps}", f"run.dir={run}", *overrides]))
        info, config, tokenizer = open_model(run)
        params, _ = load_weights(info, model := model_here(config))
    with open(text) as file:  # The held-out part is its end.
        tokens = tokenizer.encode(file.read())[-BATCHES * ROWS * (LENGTH + 1) :]
    batches, evaluate = tokens.reshape(BATCHES, ROWS, -1), Objective(model).eval_step
    losses = [evaluate(params, pack([*rows], LENGTH, tokenizer.eos_id)) for rows in batches]
    counts = np.sum(jax.device_get([loss.metrics[BalancingBias.tally] for loss in losses]), 0)[1:]
    return counts.max(1) / counts.mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", metavar="TEXT_FILE")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    for name, overrides in {"with the bias": [], "without": ["model.bias_rate=0"]}.items():
        print(f"{name}: {busiest_experts(args.text, args.steps, *overrides).round(2)}", flush=True)


if __name__ == "__main__":
    main()
