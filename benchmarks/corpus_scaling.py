"""Does ten times the corpus cost ten times the preparation, and nothing more?

    python benchmarks/corpus_scaling.py [--megabytes 100] [--repeats 3] [key=value ...]

Runs the `meshrun` program on a JSON Lines file and on one ten times its size, and prints medians.
Overrides such as `data.tokenizer=openai-community/gpt2` go to every command.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

MESHRUN = Path(sys.executable).with_name("meshrun")


def write_corpus(file: Path, size: int) -> None:
    """The standard library in records of 4,000 characters, repeated as often as it takes."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    with file.open("w") as out:
        for module in itertools.cycle(modules):
            text = module.read_text()
            for start in range(0, len(text), 4000):
                size -= out.write(json.dumps({"text": text[start : start + 4000]}) + "\n")
                if size <= 0:
                    return


def run(arguments: list[str], until_growth_of: Path | None = None) -> tuple[float, float]:
    """Seconds until the command ends, or until it adds to a file, and its peak memory in MB."""
    size = until_growth_of.stat().st_size if until_growth_of else 0
    with tempfile.TemporaryFile("w+") as log:
        start, seconds = time.perf_counter(), None
        process = subprocess.Popen([MESHRUN, *arguments], stdout=log, stderr=log)
        # Popen's own `wait` discards the resource usage.
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if seconds is None and until_growth_of and until_growth_of.stat().st_size > size:
                seconds = time.perf_counter() - start
            time.sleep(0.005)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            log.seek(0)
            sys.exit(f"meshrun {' '.join(arguments)} failed:\n{log.read()}")
    peak = ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds or time.perf_counter() - start, peak / 1e6


def measure(size: int, repeats: int, overrides: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        corpus, cache, folder = (Path(scratch, name) for name in ("corpus.jsonl", "cache", "run"))
        write_corpus(corpus, size)
        # A held-out fraction would grow with the corpus, and so would the time to evaluate it.
        config = ["quickstart", f"data.train={corpus}", f"data.cache={cache}", "data.eval=null", *overrides]
        preparations = []
        for _ in range(repeats):
            shutil.rmtree(cache, ignore_errors=True)
            preparations.append(run(["data", "prepare", *config]))
        train = ["train", *config, f"run.dir={folder}", "log.every=1"]
        run([*train, "run.steps=1"])
        resumes = [run([*train, f"run.steps={2 + i}"], folder / "metrics.jsonl") for i in range(repeats)]
    columns = [*zip(*preparations, strict=True), *zip(*resumes, strict=True)]
    names = ["prepare, s", "prepare, peak MB", "resume to first step, s", "resume, peak MB"]
    return dict(zip(names, map(statistics.median, columns), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=100, help="the size of the smaller corpus")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    small, large = (measure(n * args.megabytes * 10**6, args.repeats, args.overrides) for n in (1, 10))
    print(f"| | {args.megabytes:,} MB | {10 * args.megabytes:,} MB | ratio |\n|---|---|---|---|")
    for name in small:
        print(f"| {name} | {small[name]:.2f} | {large[name]:.2f} | {large[name] / small[name]:.2f} |")


if __name__ == "__main__":
    main()
