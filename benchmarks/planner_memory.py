"""The planner's memory beside the compiler's, across models, meshes and remat. It needs no accelerator.

    python benchmarks/planner_memory.py          # the TPU compiler, through `meshrun compile`; needs libtpu
    python benchmarks/planner_memory.py --cpu    # the CPU's compiler, in float32, on simulated devices

It fails if an estimate is off by over 15%, or if the planner calls a case fitting that the TPU compiler rejects.
"""

import argparse
import json
import subprocess
import sys
from typing import Any, NamedTuple

import jax

from meshrun.configs import load_config
from meshrun.trainer.environment import configure_jax
from meshrun.trainer.program import Program

LIMIT = 0.15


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
        return [f"mesh={{{self.mesh}}}", *keys.split()]


CASES = [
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
ON_THE_CPU = ["step.precision=f32", "step.attention=xla", "step.scan=true"]


def ask(command: str, case: Case, *more: str) -> dict[str, Any]:
    words = [command, case.preset, *case.overrides(), *more, "--on", case.on, "--json"]
    return json.loads(subprocess.check_output([sys.executable, "-P", "-m", "meshrun.cli", *words]))


def compile_for_the_cpu(case: Case) -> dict[str, Any]:
    config = load_config(case.preset, case.overrides() + ON_THE_CPU)
    program = Program.on(config, jax.devices()[: config.mesh.stated_devices])
    memory: Any = program.compile().memory_analysis()
    return {"peak_gib": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("cases", nargs="*", type=int, help="by number, from 0")
    args, sound = parser.parse_args(), []
    configure_jax()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 64)
    print("| case | planner, GiB | compiler, GiB | error |\n|---|---|---|---|")
    for case in [CASES[number] for number in args.cases] or CASES:
        planned = ask("plan", case, *ON_THE_CPU * args.cpu, "--keep-layout")
        compiled = compile_for_the_cpu(case) if args.cpu else ask("compile", case)
        ours, theirs = planned["memory_gib"], compiled["peak_gib"]
        misled = planned["fits"] and not compiled.get("fits", True)
        name = f"{case.preset} {' '.join(case.overrides())}{', which does not fit' * misled}"
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {ours / theirs - 1:+.0%} |", flush=True)
        sound.append(abs(ours / theirs - 1) <= LIMIT and not misled)
    print(f"{sum(sound)} of {len(sound)} are within {LIMIT:.0%}.")
    sys.exit(not all(sound))


if __name__ == "__main__":
    main()
