"""The planner's memory beside the compiler's, across models, meshes and remat. It needs no accelerator.

    python benchmarks/planner_memory.py [gpu]       # the cases that the formulas were made with; needs the cuda extra
    python benchmarks/planner_memory.py held-out    # further GPU cases
    python benchmarks/planner_memory.py families    # stacks of unlike layers; minutes for each
    python benchmarks/planner_memory.py tpu         # needs libtpu

It fails if more than one estimate in twelve is off by over 15%, or if the planner calls a case fitting that doesn't.
"""

import argparse
import json
import subprocess
import sys
from typing import Any, NamedTuple

LIMIT = 0.15
SHAPES = {
    "llama-1b": [
        "llama3-8b",
        "model={layers: 16, d_model: 2048, heads: 32, kv_heads: 8, mlp_dim: 8192, vocab_size: 128256}",
        "model.tie_embeddings=true",
    ],
    "qwen3-30b-a3b": [
        "mixtral-8x7b",
        "model={family: qwen3_moe, layers: 48, d_model: 2048, heads: 32, kv_heads: 4, head_dim: 128, mlp_dim: 768}",
        *("model.vocab_size=151936", "model.experts=128", "model.experts_per_token=8"),
    ],
}


class Case(NamedTuple):
    preset: str
    on: str
    mesh: str
    remat: str
    batch: int
    length: int
    more: str = ""

    def overrides(self) -> list[str]:
        keys = f"step.remat={self.remat} data.batch_size={self.batch} data.seq_len={self.length} {self.more}"
        preset, *shape = SHAPES.get(self.preset, [self.preset])
        return [preset, *shape, f"mesh={{{self.mesh}}}", *keys.split()]


GPU = [
    Case("gpt2-124m", "h100:8", "data: 8", "none", 256, 1024),
    Case("gpt2-124m", "a100:8", "fsdp: 4, tensor: 2", "full", 512, 1024),
    Case("llama-1b", "h100:1", "fsdp: 1", "none", 8, 2048),
    Case("llama-1b", "h100:1", "fsdp: 1", "full", 32, 2048, "step.microbatches=4"),
    Case("llama-1b", "h100:8", "fsdp: 8", "dots", 64, 2048, "step.precision=fp8"),
    Case(
        "llama-1b",
        "h100:8",
        "data: 8",
        "attention",
        128,
        2048,
        "step.microbatches=2 step.shard_optimizer=true",
    ),
    Case("llama3-8b", "h100:8", "fsdp: 8", "full", 8, 8192),
    Case("llama3-8b", "h100:8", "fsdp: 8", "full", 32, 4096, "step.microbatches=4"),
    Case("llama3-8b", "h100:8", "fsdp: 8", "none", 32, 8192),
    Case("llama3-8b", "h100:4", "fsdp: 4", "offload", 8, 4096, "step.offload_optimizer=true"),
    Case("llama3-8b", "h100:64", "fsdp: 64", "dots", 64, 4096),
    Case("llama3-8b", "h100:64", "fsdp: 16, tensor: 4", "none", 64, 2048),
    Case("llama3-8b", "h100:64", "fsdp: 16, context: 4", "full", 16, 131072),
    Case("llama3-8b", "h100:64", "data: 8, fsdp: 8", "full", 128, 4096, "optimizer.name=adafactor"),
    Case("llama3-8b", "h100:32", "stage: 4, fsdp: 8", "full", 128, 4096),
    Case("llama3-8b", "h100:64", "stage: 4, fsdp: 4, tensor: 4", "dots", 32, 4096),
    Case("llama3-8b", "a100:8", "fsdp: 8", "full", 16, 4096, "model.lora.rank=16"),
    Case("llama3-70b", "h100:64", "fsdp: 64", "full", 64, 8192),
    Case("llama3-70b", "h200:64", "fsdp: 8, tensor: 8", "dots", 32, 4096, "step.microbatches=2"),
    Case("llama3-70b", "h100:64", "stage: 4, fsdp: 16", "full", 128, 4096),
    Case("gpt3-175b", "b200:64", "fsdp: 16, tensor: 4", "full", 64, 2048),
    Case("mixtral-8x7b", "h100:64", "fsdp: 64", "full", 256, 4096),
    Case("mixtral-8x7b", "h100:64", "fsdp: 8, expert: 8", "dots", 64, 4096),
    Case("qwen3-30b-a3b", "h100:8", "expert: 8", "full", 8, 4096),
]
HELD_OUT = [
    Case("gpt2-124m", "h100:8", "fsdp: 8", "dots", 256, 1024),
    Case("llama-1b", "h100:8", "fsdp: 4, context: 2", "none", 16, 8192),
    Case("llama-1b", "h100:8", "stage: 2, data: 4", "full", 64, 2048),
    Case("llama3-8b", "h100:16", "data: 2, fsdp: 8", "attention", 64, 8192, "step.microbatches=2"),
    Case("llama3-8b", "h100:8", "tensor: 8", "full", 4, 4096),
    Case("llama3-8b", "b200:16", "fsdp: 16", "none", 32, 4096, "optimizer.name=muon"),
    Case("llama3-70b", "h100:16", "fsdp: 16", "full", 16, 4096),
    Case("llama3-70b", "h100:128", "stage: 8, fsdp: 2, tensor: 8", "full", 64, 4096),
    Case("llama3-405b", "h100:512", "fsdp: 64, tensor: 8", "full", 128, 8192),
    Case("mixtral-8x7b", "h100:32", "fsdp: 8, expert: 4", "full", 64, 4096),
    Case("mixtral-8x7b", "h200:64", "fsdp: 32, tensor: 2", "dots", 32, 4096),
    Case("qwen3-30b-a3b", "h100:32", "fsdp: 4, expert: 8", "attention", 64, 4096),
]
# The first five are the presets as they stand, on the meshes that `mesh: auto` picks.
FAMILIES = [
    Case("deepseek-v3", "h100:1024", "fsdp: 256, tensor: 4", "full", 2048, 4096),
    Case("gpt-oss-120b", "h100:128", "data: 2, fsdp: 16, expert: 4", "full", 512, 4096),
    Case("qwen3.5-35b-a3b", "h100:32", "fsdp: 32", "full", 256, 4096),
    Case("qwen3.5-0.8b", "h100:8", "fsdp: 8", "full", 128, 4096),
    Case("gemma4-e2b", "h100:8", "fsdp: 8", "full", 64, 4096),
    Case("qwen3.5-0.8b", "h100:8", "fsdp: 4, tensor: 2", "dots", 32, 4096),
    Case("qwen3.5-0.8b", "h100:8", "stage: 2, fsdp: 4", "full", 128, 4096),
]
TPU = [
    Case("gpt2-124m", "v5e:8", "data: 8", "none", 64, 1024),
    Case("gpt2-124m", "v5e:8", "fsdp: 8", "dots", 256, 1024),
    Case("gpt2-124m", "v5e:8", "fsdp: 4, tensor: 2", "full", 512, 1024),
    Case("llama3-8b", "v5e:8", "fsdp: 8", "full", 8, 2048),
    Case("llama3-8b", "v6e:8", "fsdp: 8", "full", 16, 4096),
    Case("llama3-8b", "v6e:8", "fsdp: 8", "full", 32, 4096, "step.microbatches=4"),
    Case("llama3-8b", "v6e:64", "fsdp: 64", "dots", 64, 4096),
    Case("llama3-8b", "v5p:64", "fsdp: 64", "none", 64, 4096),
    Case("llama3-8b", "v5p:64", "fsdp: 16, tensor: 4", "none", 64, 2048),
    Case("llama3-8b", "v5p:64", "fsdp: 16, context: 4", "dots", 16, 16384),
    Case("llama3-8b", "v5p:64", "data: 8, fsdp: 8", "full", 128, 4096),
    Case("llama3-8b", "v5p:64", "data: 16, fsdp: 4", "full", 128, 4096, "step.shard_optimizer=true"),
    Case("llama3-8b", "v5p:64", "stage: 4, fsdp: 16", "full", 128, 4096),
    Case("llama3-8b", "v5p:64", "stage: 4, fsdp: 4, tensor: 4", "dots", 32, 4096),
    Case("llama3-8b", "v5e:64", "fsdp: 64", "full", 64, 4096, "optimizer.name=adafactor"),
    Case("llama3-8b", "v5e:64", "fsdp: 64", "full", 128, 4096, "model.lora.rank=16"),
    Case("llama3-70b", "v5e:64", "fsdp: 64", "full", 64, 4096),
    Case("llama3-70b", "v5p:64", "fsdp: 64", "full", 128, 4096),
    Case("llama3-70b", "v5p:64", "fsdp: 8, tensor: 8", "dots", 32, 4096, "step.microbatches=2"),
    Case("llama3-70b", "v5p:64", "stage: 8, fsdp: 2, tensor: 4", "full", 32, 4096),
    Case("gpt3-175b", "v5p:64", "fsdp: 16, tensor: 4", "full", 64, 2048),
    Case("mixtral-8x7b", "v5p:64", "fsdp: 64", "full", 128, 4096),
    Case("mixtral-8x7b", "v5p:64", "fsdp: 16, expert: 4", "full", 128, 4096),
    Case("mixtral-8x7b", "v5p:64", "fsdp: 32, tensor: 2", "dots", 32, 4096),
]
CASES = {"gpu": GPU, "held-out": HELD_OUT, "families": FAMILIES, "tpu": TPU}


def ask(command: str, case: Case, *more: str) -> dict[str, Any]:
    words = [command, *case.overrides(), *more, "--on", case.on, "--json"]
    return json.loads(subprocess.check_output([sys.executable, "-P", "-m", "meshrun.cli", *words]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="?", choices=CASES, default="gpu")
    parser.add_argument("numbers", nargs="*", type=int, help="of the cases to run, from 0")
    args, close, misled = parser.parse_args(), [], []
    print(
        "| case | planner, GiB | compiler, GiB | error | fits | saving, GiB | flops_ratio |\n"
        + "|---" * 7
        + "|"
    )
    for case in [CASES[args.cases][number] for number in args.numbers] or CASES[args.cases]:
        planned, compiled = ask("plan", case, "--keep-layout"), ask("compile", case)
        ours, theirs = planned["memory_gib"], compiled["peak_gib"]
        name, fits = " ".join(map(str, case)), f"{planned['fits']}, {compiled['fits']}"
        cells = [f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs - 1:+.0%}", fits, compiled["save_peak_gib"]]
        print(f"| {' | '.join(map(str, [name, *cells, compiled['flops_ratio']]))} |", flush=True)
        close.append(abs(ours / theirs - 1) <= LIMIT)
        misled.append(planned["fits"] and not compiled["fits"])
    print(
        f"{sum(close)} of {len(close)} are within {LIMIT:.0%}, and {sum(misled)} are wrongly called fitting."
    )
    sys.exit(any(misled) or 12 * close.count(False) > len(close))


if __name__ == "__main__":
    main()
