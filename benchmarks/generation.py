"""Greedy generation with SmolLM2-135M in float32 on the CPU, against Transformers back to back.

    python benchmarks/generation.py TORCH_PYTHON PEER_SCRIPT [--prompts 32 1] [--tokens 256] [--rounds 2]

`PEER_SCRIPT MODEL PROMPTS.jsonl MAX_TOKENS` must print a JSON line with `text` for each prompt, and on stderr
`seconds=` for generating. Our own seconds are those of a second call of `generate`, so without compiling. The
commands are timed from start to exit, ours with an empty compile cache and again with that cache.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"
SUBJECTS = ("the ocean", "a small village in the mountains", "prime numbers", "the printing press")
OPENINGS = (
    "The history of {} begins",
    "Here are ten facts about {}:\n1.",
    "Once upon a time, a student who wanted to know everything about {} went to the library and",
    "Chapter 1\n\nWhy does {} matter? To answer that question, we must first",
    "In this lesson we will study {}.",
    "Scientists who study {} have recently found that",
    "Q: What should a child know about {}?\nA:",
    "An essay on {}, in three parts. First,",
)
GENERATING = """
import json, sys, time, meshrun.inference
model, prompts = meshrun.inference.load(sys.argv[1]), [json.loads(line)["prompt"] for line in open(sys.argv[2])]
for _ in range(2):
    began = time.perf_counter()
    model.generate(prompts, max_tokens=int(sys.argv[3]), temperature=0)
print(time.perf_counter() - began)
"""


def timed(*command: object, **environment: str) -> tuple[float, subprocess.CompletedProcess[str]]:
    began, environment = time.perf_counter(), os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=True, env=environment)
    return time.perf_counter() - began, done


def one_round(count: int, args: argparse.Namespace) -> tuple[float, ...]:
    prompts = [opening.format(subject) for subject in SUBJECTS for opening in OPENINGS][:count]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "prompts.jsonl")
        file.write_text("".join(json.dumps({"prompt": each}) + "\n" for each in prompts))
        caches = {
            "XDG_CACHE_HOME": scratch,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        }
        sample = [sys.executable, "-m", "meshrun.cli", "sample", MODEL, "--prompts", file, "--json"]
        sample += ["--max-tokens", args.tokens, "--temperature", 0]
        (cold, ours), (warm, _) = timed(*sample, **caches), timed(*sample, **caches)
        generating = float(
            timed(sys.executable, "-c", GENERATING, MODEL, file, args.tokens, **caches)[1].stdout
        )
        whole, theirs = timed(args.python, args.peer, MODEL, file, args.tokens)
    lines, their_lines = ([*map(json.loads, each.stdout.splitlines())] for each in (ours, theirs))
    same = sum(mine["text"] == other["text"] for mine, other in zip(lines, their_lines, strict=True))
    tokens, their_seconds = (
        sum(len(each["tokens"]) for each in lines),
        re.findall(r"seconds=([\d.]+)", theirs.stderr),
    )
    return tokens / generating, tokens / float(their_seconds[0]), cold, warm, whole, same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", metavar="TORCH_PYTHON")
    parser.add_argument("peer", metavar="PEER_SCRIPT")
    parser.add_argument("--prompts", type=int, nargs="+", default=[32, 1])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    print(
        "| prompts | tokens/s | Transformers' | ratio | command, s: cold, warm | Transformers' | ratios | same text |"
    )
    print("|---" * 8 + "|")
    for count in args.prompts:
        rounds = [one_round(count, args) for _ in range(args.rounds)]
        speed, theirs, cold, warm, whole, same = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"| {count} | {speed:.1f} | {theirs:.1f} | {speed / theirs:.2f} | {cold:.1f}, {warm:.1f} | {whole:.1f} "
            f"| {whole / cold:.2f}, {whole / warm:.2f} | {same:g} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
