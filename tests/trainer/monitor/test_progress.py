"""What a run shows and records beside its loss, and the user's callback."""

import contextlib
import os
import pty
import re
import subprocess
import termios
import time
from types import SimpleNamespace

import pytest

from meshrun.common.tables import Table
from meshrun.configs import load_config
from meshrun.journal import RunFolder
from meshrun.journal.goodput import read_goodput
from meshrun.planner import plan
from meshrun.runtime.console import in_notebook
from meshrun.trainer import layout, train
from meshrun.trainer.monitor.gauges import planned_step_seconds, usd_per_hour
from tests.support import MESHRUN, TINY, kept_steps, scalar, step_of


@pytest.mark.integration
def test_a_terminal_gets_one_line_that_rewrites_itself(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    job = subprocess.Popen(
        [*MESHRUN, "train", *TINY, "checkpoint.every=3", f"run.dir={tmp_path}"], stderr=theirs
    )
    os.close(theirs)
    output = b""
    with contextlib.suppress(OSError):  # How a terminal says that it has closed.
        while chunk := os.read(ours, 4096):
            output += chunk
    assert job.wait() == 0
    screen = [line.rpartition("\r")[2].strip() for line in output.decode().split("\r\n")]
    assert screen[1:3] == ["Saved step 3.", "Saved step 6."]
    assert re.fullmatch(r"step 6/6  loss [\d.]+  [\d,]+ tokens/s  [\d.]+ GiB  0:00:00 left \S+", screen[3])
    assert (len(screen), len(screen[3]) <= 80, b"step 2/6" in output) == (5, True, True)


def test_a_callback_that_raises_saves_first_and_the_cost_adds_up_over_restarts(tmp_path, capsys):
    seen = []

    def callback(row):
        seen.append(row)
        if row["step"] == 4:
            raise LookupError("enough")

    began = time.time()
    with pytest.raises(LookupError, match="enough"):
        train(scalar(f"run.dir={tmp_path}", "log.usd_per_hour=450"), callback)  # 8 chips: $1 a second.
    assert kept_steps(tmp_path) == [4]
    first = read_goodput(RunFolder(tmp_path))
    # However slow the machine, the rent lies between what the clock showed before it was taken and after.
    assert sum(first["seconds"].values()) - 0.01 <= first["cost_usd"] <= time.time() - began

    began = time.time()
    metrics = train(scalar(f"run.dir={tmp_path}", "log.usd_per_hour=900"), callback).metrics
    assert seen == metrics
    downtime = read_goodput(RunFolder(tmp_path))["seconds"]["downtime"]
    second = metrics[-1]["elapsed_seconds"] - sum(first["seconds"].values()) - downtime
    assert second - 0.01 <= (metrics[-1]["cost_usd"] - first["cost_usd"]) / 2 <= time.time() - began
    with open("/proc/self/status") as status:
        peak_gib = int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) / 2**20
    assert metrics[-1]["memory_gib"] == pytest.approx(peak_gib, rel=0.1)
    output = capsys.readouterr().err
    assert ("\r" in output, len(re.findall("^step ", output, re.MULTILINE))) == (False, 6)


def test_a_known_chip_has_its_price_and_its_planned_step():
    config, h100 = (
        load_config("llama3-8b", ["mesh={fsdp: 64}"]),
        SimpleNamespace(device_kind="NVIDIA H100 80GB HBM3"),
    )
    (planned,) = plan(config, "h100:64", tokens=1e9, keep_layout=True)
    assert (
        planned_step_seconds(config, SimpleNamespace(device=h100, sizes=config.mesh))
        == planned["step_seconds"]
    )
    assert usd_per_hour(config, [h100] * 64) == 64 * planned["assumptions"]["usd_per_hour"]
    assert usd_per_hour(config, [SimpleNamespace(device_kind="cpu")]) is None


def test_the_layout_table_has_the_shards_that_devices_really_get():
    real = step_of("mesh={stage: 2, fsdp: 2, tensor: 2}", devices=8)
    shown = {row[0]: row[3] for row in layout(real.config, 8).rows}
    weight = real.state_shapes.params["stack"]["block"]["mlp"]["up"]["weight"]
    assert (
        shown["stack.block.mlp.up.weight"] == str(weight.sharding.shard_shape(weight.shape)) == "(1, 24, 16)"
    )


def test_a_table_shows_markup_as_text():
    page = Table(["<b>"], [["<script>"]], "<i>")._repr_html_()
    assert re.findall("&lt;(\\w+)&gt;", page) == ["i", "b", "script"]


def test_importing_ipykernel_makes_no_notebook():
    import ipykernel.kernelapp  # noqa: F401

    assert not in_notebook()
