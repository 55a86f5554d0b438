"""The script that runs on rented hardware must not be found broken there."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


def accelerator(*words):
    command = [sys.executable, ROOT / "benchmarks/accelerator.py", *words, "--json", "found.json"]
    status = subprocess.run(command).returncode
    return status, json.loads(Path("found.json").read_text())


@pytest.mark.slow
def test_the_accelerator_benchmark_runs_on_a_cpu_and_goes_on_after_a_failure():
    status, parts = accelerator("--tiny", "--torch", "/bin/false")
    assert (status, [name for name, part in parts.items() if not part["passed"]]) == (1, ["torch"])
    assert all(len(part["findings"]) > 1 for name, part in parts.items() if name != "torch")


def test_the_planners_accuracy_script_fills_blanks_and_names_bad_rows(tmp_path):
    (tmp_path / "runs.csv").write_text(
        "id,accelerator,layers,d_model,chips,tokens_per_s_per_chip\n"
        "small,H100,24,2048,8,\nlarge,TPU-v5p,96,12288,,\nbroken,H100,,2048,8,\n"
    )
    command = [sys.executable, ROOT / "benchmarks/planner_accuracy.py", tmp_path / "runs.csv"]
    done = subprocess.run(command, capture_output=True, text=True)
    speeds = {name: float(speed) for name, speed in (line.split(",") for line in done.stdout.splitlines())}
    assert 0.3 < speeds["small"] * 6 * 1.3e9 / 989e12 < 0.7
    assert 0.3 < speeds["large"] * 6 * 175e9 / 459e12 < 0.8
    assert (done.returncode, done.stderr) == (2, f"{tmp_path / 'runs.csv'}, row 4: layers is blank\n")
