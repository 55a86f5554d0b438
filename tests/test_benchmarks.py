"""The script that runs on rented hardware must not be found broken there."""

import subprocess
import sys

from tests.support import ROOT


def test_the_accelerator_benchmark_runs_on_a_cpu():
    command = [sys.executable, ROOT / "benchmarks/accelerator.py", "--tiny", "step.precision=bf16"]
    output = subprocess.check_output(command, text=True)
    assert "cross-entropy: relative error" in output
    assert "tokens/s" in output
