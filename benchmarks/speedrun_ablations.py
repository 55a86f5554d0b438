"""The `speedrun` preset at depth 2, with one thing taken away or added at a time.

python benchmarks/speedrun_ablations.py [--seeds 0 1 2] [--only NAME ...]
"""

import argparse
import statistics
import tempfile
from typing import Any

import jax
from flax import nnx

from meshrun.configs import load_config
from meshrun.models import MLP, Attention, Llama
from meshrun.trainer import train

VARIANT = ["model.base=llama"]
ABLATIONS = {
    "speedrun": [],
    "AdamW": ["optimizer.name=adamw", "optimizer.lr=4e-3"],
    "no QK norm": ["model.qk_norm=false"],
    "cosine to a tenth": ["optimizer.schedule=cosine", "optimizer.min_lr=7e-4"],
    "ReLU²": [*VARIANT, "model.family=speedrun_ablations:SquaredRelu"],
    "zeroed projections": [*VARIANT, "model.family=speedrun_ablations:ZeroedProjections"],
    "logit cap": ["model.logit_cap=15"],
    "faster embedding": ["optimizer.groups=[{match: 'embedding.*', lr_scale: 10, weight_decay: 0}]"],
}


class SquaredRelu(Llama):
    """No gate, and as many weights."""

    def make_mlp(self, config: Any, rngs: nnx.Rngs) -> MLP:
        mlp = MLP(
            config, lambda x: jax.nn.relu(x) ** 2, bias=False, hidden=config.mlp_dim * 3 // 2, rngs=rngs
        )
        mlp.gate = None
        return mlp


class ZeroedProjections(Llama):
    """Each layer starts as the identity."""

    def make_mlp(self, config: Any, rngs: nnx.Rngs) -> MLP:
        mlp: Any = super().make_mlp(config, rngs)
        mlp.down.weight[...] *= 0
        return mlp

    def make_attention(self, config: Any, rngs: nnx.Rngs) -> Attention:
        attention = super().make_attention(config, rngs)
        attention.out.weight[...] *= 0
        return attention


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for every run")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", choices=ABLATIONS, default=ABLATIONS)
    args = parser.parse_args()
    print("| change | mean held-out loss | each seed's |\n|---|---|---|")
    for name in args.only:
        losses = []
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder:
                keys = ["model.layers=2", "eval.every=1e9", f"run.seed={seed}", f"run.dir={folder}"]
                config = load_config("speedrun", [*keys, *ABLATIONS[name], *args.overrides])
                losses.append(train(config).metrics[-1]["eval_loss"])
        print(
            f"| {name} | {statistics.mean(losses):.3f} | {', '.join(f'{x:.3f}' for x in losses)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
