"""The speed of `meshrun data prepare` with a Hugging Face tokenizer, as a ratio to `datasets.map`.

    python benchmarks/prepare_against_datasets.py --peer PYTHON [--megabytes 200] [--rounds 3] [--tokenizer NAME]

PYTHON has `datasets` and `transformers`. Both sides tokenise the same JSON Lines file into an empty cache,
back to back. meshrun is timed as a whole command. The peer is timed over `map` alone, without its imports and
without loading the file, at the better of one process and one for each core.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from corpus_scaling import MESHRUN, write_corpus

PEER = """
import sys, time, datasets, transformers
file, cache, name, processes = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name, model_max_length=10**9)
records = datasets.Dataset.from_json(file, cache_dir=cache)
start = time.perf_counter()
mapped = records.map(
    lambda batch: tokenizer(batch["text"], add_special_tokens=False, return_attention_mask=False),
    batched=True, remove_columns=["text"], num_proc=int(processes) or None,
)
seconds = time.perf_counter() - start
print(seconds, len(mapped) + sum(len(chunk.flatten()) for chunk in mapped.data["input_ids"].chunks))
"""


def output_of(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return done.stdout


def ours(corpus: Path, tokenizer: str) -> tuple[float, int]:
    """Seconds, and tokens with one to end each document."""
    with tempfile.TemporaryDirectory() as cache:
        keys = f"data.train={corpus}", f"data.cache={cache}", f"data.tokenizer={tokenizer}", "data.eval=null"
        start = time.perf_counter()
        said = output_of(MESHRUN, "data", "prepare", "quickstart", "model.vocab_size=null", *keys)
        return time.perf_counter() - start, int(re.findall(r"([\d,]+) tokens", said)[0].replace(",", ""))


def theirs(corpus: Path, tokenizer: str, python: str, processes: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as cache:
        seconds, tokens = output_of(python, "-c", PEER, corpus, cache, tokenizer, processes).split()[-2:]
        return float(seconds), int(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", dest="python", required=True)
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    args = parser.parse_args()
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with tempfile.TemporaryDirectory() as scratch:
        write_corpus(corpus := Path(scratch, "corpus.jsonl"), args.megabytes * 10**6)
        rounds = [
            [
                ours(corpus, args.tokenizer),
                *(theirs(corpus, args.tokenizer, args.python, n) for n in (0, cores)),
            ]
            for _ in range(args.rounds)
        ]
    if len(counts := {tokens for results in rounds for _, tokens in results}) > 1:
        sys.exit(f"The two sides made different numbers of tokens: {sorted(counts)}.")
    medians = [statistics.median(seconds for seconds, _ in results) for results in zip(*rounds, strict=True)]
    names = ["meshrun data prepare", "datasets.map, batched", f"datasets.map, batched, num_proc={cores}"]
    print(
        f"| {args.megabytes:,} MB, {counts.pop():,} tokens, {cores} cores | seconds | MB/s |\n|---|---|---|"
    )
    for name, seconds in zip(names, medians, strict=True):
        print(f"| {name} | {seconds:.2f} | {args.megabytes / seconds:.1f} |")
    print(f"\nmeshrun has {min(medians[1:]) / medians[0]:.2f} times the speed of the peer at its best.")


if __name__ == "__main__":
    main()
