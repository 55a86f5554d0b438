"""Does a conversation of ten times the exchanges cost ten times the time, and little memory?

    python benchmarks/long_conversation.py [--exchanges 100] [--repeats 3] [key=value ...]

Runs `meshrun data prepare` on one conversation and on one ten times as long, with rows that cut them short and
with rows that hold them whole, and prints medians. The time to encode the record alone leaves out the
program's start. Overrides such as `data.chat_template=FILE` go to every command.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import timeit
from collections import Counter
from pathlib import Path
from typing import Any

from corpus_scaling import run

from meshrun.configs import load_config
from meshrun.corpus import load_tokenizer
from meshrun.corpus.examples.conversations import Conversations

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXCHANGE_BYTES = 512


def conversation(exchanges: int) -> dict[str, Any]:
    question = "Which trains leave platform {:04} before noon, and where do they stop on the way? " * 2
    answer = "Train {:04} leaves at nine and calls at every station along the coast. " * 4
    turns = ("user", question), ("assistant", answer)
    return {
        "messages": [{"role": r, "content": t.format(*[n] * 4)} for n in range(exchanges) for r, t in turns]
    }


def keys(length: int, file: Path, overrides: list[str]) -> list[str]:
    data = [f"data.train={file}", "data.eval=null", f"data.tokenizer={TOKENIZER}", f"data.seq_len={length}"]
    return ["task.name=sft", *data, *overrides]


def prepare(exchanges: int, length: int, repeats: int, overrides: list[str]) -> list[float]:
    """The command's seconds and peak MB."""
    with tempfile.TemporaryDirectory() as scratch:
        file, cache, runs = Path(scratch, "chat.jsonl"), Path(scratch, "cache"), []
        file.write_text(json.dumps(conversation(exchanges)) + "\n")
        for _ in range(repeats):
            shutil.rmtree(cache, ignore_errors=True)
            runs.append(run(["data", "prepare", *keys(length, file, overrides), f"data.cache={cache}"]))
    return [*map(statistics.median, zip(*runs, strict=True))]


def encode(exchanges: int, length: int, repeats: int, overrides: list[str]) -> float:
    config = load_config("quickstart", keys(length, Path("chat.jsonl"), overrides))
    examples, record = Conversations(config, load_tokenizer(config.data)), conversation(exchanges)
    (source,) = config.data.train_sources
    times = timeit.repeat(lambda: [*examples.encode(record, source, Counter())], number=1, repeat=repeats + 1)
    return statistics.median(times[1:])  # The first also tries the template out.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--exchanges", type=int, default=100, help="of the shorter conversation")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    sizes = args.exchanges, 10 * args.exchanges
    cases = [(size, length) for length in (2048, sizes[1] * EXCHANGE_BYTES) for size in sizes]
    # All commands come first: a child's peak memory is at least its parent's.
    found = {case: prepare(*case, args.repeats, args.overrides) for case in cases}
    for case in cases:
        found[case].append(encode(*case, args.repeats, args.overrides))
    print(
        f"| data.seq_len | | {sizes[0]:,} exchanges | {sizes[1]:,} exchanges | ratio |\n|---|---|---|---|---|"
    )
    for short, long in zip(cases[::2], cases[1::2], strict=True):
        names = "prepare, s", "prepare, peak MB", "the record alone, s"
        for name, a, b in zip(names, found[short], found[long], strict=True):
            print(f"| {short[1]:,} | {name} | {a:.3g} | {b:.3g} | {b / a:.1f} |")


if __name__ == "__main__":
    main()
