"""The catalogue, users' own hardware, and calibration."""

import csv
import json

import pytest

from meshrun.planner.chips import catalogue, chip_named
from meshrun.trainer import train
from tests.support import ROOT, TINY, meshrun, rows, tiny

ACCELERATORS = ROOT.parent / "shared/data/accelerators.csv"
LAPTOP = """
laptop: {tflops: {bf16: 1}, flash: false, memory_gib: 16, memory_gb_per_s: 50, links: pcie, node: 8, link_gb_per_s: 9}
"""


@pytest.fixture
def laptop(tmp_path):
    (tmp_path / "laptop.yaml").write_text(LAPTOP)
    return ["--hardware", tmp_path / "laptop.yaml"]


def test_every_chip_has_a_source():
    assert [chip.name for chip in catalogue().values() if not chip.source] == []


@pytest.mark.skipif(not ACCELERATORS.exists(), reason="the reference table of accelerators is not here")
def test_the_catalogue_agrees_with_the_reference_table():
    for row in csv.DictReader(ACCELERATORS.read_text().splitlines()):
        chip = chip_named(row["id"], catalogue())
        ours = {
            "bf16_tflops": chip.tflops.get("bf16"),
            "hbm_gb": chip.memory_gib,
            "hbm_gb_per_s": chip.memory_gb_per_s,
            "scaleup_gb_per_s_per_direction": chip.link_gb_per_s,
            "scaleout_gbit_per_s_per_chip": chip.network_gbit_per_s,
            "tdp_w": chip.watts,
        }
        known = {column: float(row[column]) for column in ours if row[column]}
        assert known.items() <= ours.items(), chip.name


def test_a_file_adds_a_cluster_whose_weak_network_shows(plan, tmp_path):
    file = tmp_path / "site.yaml"
    file.write_text(
        "ours: {like: h100, usd_per_hour: 1}\n"
        "thin: {like: ours, group: 1, oversubscription: 8}\n"
        "dragon: {like: thin, topology: dragonfly}\n"
    )
    on = [f"--on={name}:64" for name in ("h100", "ours", "thin", "dragon")]
    stock, ours, thin, dragon = plan(
        "llama3-70b", "mesh={}", *on, "--keep-layout", "--tokens=1B", "--hardware", file
    )
    assert stock["step_seconds"] == ours["step_seconds"] < thin["step_seconds"] < dragon["step_seconds"]
    assert ours["cost_usd"] == pytest.approx(stock["cost_usd"] / 3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fpga: {memory_gib: 16}", "No tflops.bf16 is known for fpga"),
        ("fpga: {like: h1000}", "Did you mean h100?"),
        ("fpga: {memory_gb: 16}", "Did you mean memory_gib?"),
        ("fpga: {watts: -1}", "watts"),
        ("fpga: {links: torus}", "`links: torus` goes with"),
        ("- fpga", "must map names to figures"),
        ("", "must map names to figures"),
    ],
)
def test_a_bad_file_gets_one_message(refusal, tmp_path, text, message):
    (tmp_path / "chips.yaml").write_text(text)
    assert message in refusal(*TINY, "--on", "fpga:1", "--hardware", tmp_path / "chips.yaml")


@pytest.mark.integration
def test_a_pilot_run_makes_the_plan_match_it(plan, refusal, laptop, tmp_path):
    run = tmp_path / "pilot"
    train(tiny(f"run.dir={run}"))
    measured = sorted(row["step_seconds"] for row in rows(run / "metrics.jsonl")[1:])[2]
    words = [*TINY, "step.precision=f32", "--keep-layout", "--calibrate", run]
    assert plan(*words, "--on", "laptop:8", *laptop)["step_seconds"] == pytest.approx(measured)
    assert "measured cpu, which no --on names" in refusal(*words, "--on", "h100:8")


@pytest.mark.integration
def test_the_doctors_report_replaces_the_rates(plan, laptop, tmp_path):
    report = tmp_path / "doctor.json"
    report.write_text(meshrun("doctor", "--json", cwd=tmp_path, env={"JAX_NUM_CPU_DEVICES": "1"}).stdout)
    device = json.loads(report.read_text())["devices"][0]
    told = [
        f"--assume=measured_tflops={device['tflops']}",
        f"--assume=memory_gb_per_s={device['memory_gb_per_s']}",
    ]
    calibrated, by_hand, stock = (
        plan(*TINY, "--on", "laptop:1", *laptop, *more)["step_seconds"]
        for more in (["--calibrate", report], told, [])
    )
    assert calibrated == pytest.approx(by_hand) != stock
