"""Does the report stay quick as a run grows?

    python benchmarks/report_scaling.py [--steps 10000 100000 1000000] [--repeats 3]

Makes up a run that logs every step and fails every 5,000, and prints medians: the time and memory that
`meshrun report` takes, the page's size and, if `chromium` is on PATH, the time until every chart is drawn.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

MESHRUN = Path(sys.executable).with_name("meshrun")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def write_run(folder: Path, steps: int) -> None:
    (folder / "config.yaml").write_text(f"run: {{steps: {steps}}}\n")
    noise = random.Random(0).gauss
    with (folder / "metrics.jsonl").open("w") as metrics, (folder / "events.jsonl").open("w") as events:
        for step in range(1, steps + 1):
            loss, seconds = 1.8 + 9 * step**-0.3, noise(2, 0.02)
            row = {
                "step": step,
                "loss": noise(loss, 0.03),
                "grad_norm": noise(1, 0.1),
                "lr": 3e-4 / step**0.5,
            }
            row |= {"tokens": step * 2**22, "step_seconds": seconds, "tokens_per_s": 2**22 / seconds}
            row |= {"mfu": 0.8 / seconds, "elapsed_seconds": step * 2.1, "cost_usd": step * 0.7}
            row |= {"memory_gib": 61.5, "data_wait_seconds": abs(noise(0, 1e-3)), "energy_kwh": step * 0.2}
            row |= {"gpu_utilisation": noise(0.95, 0.01), "gpu_watts": noise(650, 9)}
            print(json.dumps(row | ({} if step % 500 else {"eval_loss": loss})), file=metrics)
            if step % 5000 == 1:
                start = {"time": step * 2.1, "event": "start", "step": step - 1, "planned_step_seconds": 1.9}
                print(json.dumps(start | {"device": "H100", "devices": 512, "mesh": {}}), file=events)


def report(folder: Path, page: Path) -> tuple[float, float]:
    """Seconds, and peak memory in MB."""
    began = time.perf_counter()
    process = subprocess.Popen([MESHRUN, "report", folder, "--out", page], stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("meshrun report failed.")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def seconds_to_draw(file: Path) -> float:
    if not (chromium := shutil.which("chromium")):
        return float("nan")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        began = time.perf_counter()
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn=all]")
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| steps | metrics.jsonl | to write | memory | page | to draw |\n|---|---|---|---|---|---|")
    for steps in args.steps:
        with tempfile.TemporaryDirectory() as name:
            folder, page = Path(name), Path(name, "report.html")
            write_run(folder, steps)
            trials = [(*report(folder, page), seconds_to_draw(page)) for _ in range(args.repeats)]
            written, memory, drawn = map(statistics.median, zip(*trials, strict=True))
            metrics, size = ((folder / file).stat().st_size / 1e6 for file in ("metrics.jsonl", page))
        print(
            f"| {steps:,} | {metrics:.0f} MB | {written:.1f} s | {memory:.0f} MB | {size:.1f} MB | {drawn:.1f} s |"
        )


if __name__ == "__main__":
    main()
