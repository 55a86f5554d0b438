"""`meshrun plan`, as its users ask it."""

import math
import re
import shlex

import pytest

from meshrun.cli.main import run
from tests.support import meshrun

LLAMA_3 = ["llama3-405b", "mesh={fsdp: 128, stage: 16, tensor: 8}", "data.batch_size=2048", "step.remat=none"]


def test_the_parts_add_up_and_the_rates_follow_from_the_step(plan):
    found = plan("llama3-70b", "--on", "h100:512")
    parts = found["step_parts_seconds"]
    waiting = parts.pop("communication")
    assert found["step_seconds"] == pytest.approx(sum(parts.values()) + sum(waiting.values()))
    assert found["memory_gib"] == pytest.approx(sum(found["memory_parts_gib"].values()))
    assert found["tokens_per_s_per_chip"] == pytest.approx(256 * 8192 / found["step_seconds"] / 512)
    flops = 6 * 69.5e9 + 6 * 80 * 8192 * 8192
    assert found["mfu"] == pytest.approx(found["tokens_per_s_per_chip"] * flops / 989e12, rel=1e-3)
    assert (found["fits"], math.prod(found["mesh"].values())) == (True, 512)
    assert set(waiting) <= {"fsdp", *(axis for axis, size in found["mesh"].items() if size > 1)}


def test_totals_follow_from_the_assumptions(plan):
    assumed = [
        "usd_per_hour=2",
        "watts=500",
        "power_overhead=1.2",
        "kg_co2_per_kwh=0.1",
        "purchase_usd=26280",
    ]
    assumed += ["upkeep=0", "usd_per_kwh=0.5"]
    found = plan("llama3-8b", "--on", "h100:64", "--tokens", "1T", *(f"--assume={each}" for each in assumed))
    hours = 64 * 24 * found["days"]
    assert found["days"] * 86_400 * found["goodput"] == pytest.approx(1e12 / found["tokens_per_s"], rel=1e-4)
    assert (found["cost_usd"], found["energy_mwh"]) == pytest.approx((2 * hours, 600e-6 * hours))
    assert found["co2_tonnes"] == pytest.approx(0.1 * found["energy_mwh"])
    assert found["usd_per_million_tokens"] == pytest.approx(found["cost_usd"] / 1e6)
    assert found["checkpoint_gb"] == pytest.approx(12 * 8.03, rel=1e-3)
    # Over three years the price is $1 an hour, and power $0.30.
    assert found["owning"][0]["break_even_utilisation"] == pytest.approx(1 / (2 - 0.3))
    assert found["assumptions"]["usd_per_hour"] == 2


def test_days_and_dollars_are_ranges_that_say_where_they_come_from(plan, capsys):
    words = ["llama3-8b", "--on", "h100:64", "--tokens", "1T"]
    found = plan(*words)
    for key in ("days", "cost_usd"):
        assert found[f"{key}_range"][0] < 0.9 * found[key] < 1.1 * found[key] < found[f"{key}_range"][1]
    run(["plan", *words])
    text = capsys.readouterr().out
    assert len(re.findall(r"^(days|rent, \$) +[\d.,]+ to [\d.,]+$", text, re.MULTILINE)) == 2
    assert "fitted to other trainers" in text


def test_a_pipeline_gathers_once_only_where_a_stage_fits(plan):
    def memory(preset, *keys):
        return plan(preset, "mesh={stage: 4, fsdp: 16}", *keys, "--on", "h100:64", "--keep-layout")[
            "memory_gib"
        ]

    assert memory("llama3-8b") == memory("llama3-8b", "step.gather_once=true")
    assert memory("llama3-70b") == memory("llama3-70b", "step.gather_once=false")
    assert memory("llama3-70b", "step.gather_once=true") > 80


def test_llama_3_at_its_published_layout(plan):
    found = plan(*LLAMA_3, "step.remat=full", "--on", "h100:16384", "--keep-layout", "--tokens", "15.6T")
    assert found["failures"] / found["days"] == pytest.approx(419 / 54, rel=0.01)
    assert found["goodput"] > 0.9
    assert found["step_parts_seconds"]["bubble"] > 0


def test_palm_at_its_published_layout(plan):
    found = plan("palm-540b", "--on", "v4:6144", "--keep-layout", "--tokens", "780B")
    assert found["mfu"] == pytest.approx(0.462, rel=0.1)


def test_printed_overrides_can_be_pasted_and_mean_what_was_shown(plan, capsys):
    run(["plan", "mixtral-8x7b", "--on", "v5p:64"])
    lines = [line.split("GiB") for line in capsys.readouterr().out.splitlines() if "mesh={" in line]
    assert len(lines) == 5
    for figures, overrides in lines:
        pasted = plan("mixtral-8x7b", *shlex.split(overrides), "--on", "v5p:64", "--keep-layout")
        assert figures.split() == [f"{pasted['mfu']:.1%}", f"{pasted['memory_gib']:.1f}"]
        assert pasted["fits"]


def test_a_layout_that_does_not_fit_is_judged_not_refused(plan):
    assert not plan("llama3-70b", "mesh={data: 64}", "--on", "h100:64", "--keep-layout")["fits"]


def test_hardware_is_compared_and_unknown_figures_are_asked_for(plan, capsys):
    words = ["llama3-8b", "--on", "h100:64", "--on", "v6e:64", "--tokens", "100B"]
    gpu, tpu = plan(*words)
    assert (gpu["on"], tpu["on"], tpu["energy_mwh"]) == ("h100:64", "v6e:64", None)
    run(["plan", *words])
    text = capsys.readouterr().out
    assert text.split()[:2] == ["h100:64", "v6e:64"]
    assert "For energy on v6e, give --assume watts=NUMBER." in text
    assert "of 2025" in text


def test_a_deadline_gives_the_fewest_chips_that_meet_it(plan, refusal):
    words = ["llama3-8b", "--tokens", "200B", "--deadline", "10d"]
    found = plan(*words, "--on", "h100")
    assert found["days"] <= 10
    assert "The quickest is" in refusal(*words, "--on", f"h100:{found['chips'] - 1}")
    assert "The cheapest is" in refusal(*words, "--on", "h100:128", "--budget", "1k")
    assert "The cheapest is" in refusal(*words, "--on", "h100:128", "--budget", "0.5")
    assert plan("llama3-8b", "--tokens", "200B", "--budget", "100k", "--on", "h100")["cost_usd"] <= 1e5


def test_a_faster_layout_than_the_configs_is_pointed_out(plan):
    found = plan("llama3-70b", "--on", "h100:512")
    saved = 1 - min(each["step_seconds"] for each in found["layouts"]) / found["step_seconds"]
    assert f"takes {saved:.0%} less time" in found["notes"][-1]


def test_a_figure_that_more_chips_would_need_is_asked_for(refusal, tmp_path):
    chip = (
        "{tflops: {bf16: 40}, memory_gib: 16, memory_gb_per_s: 820, links: pcie, node: 4, link_gb_per_s: 32}"
    )
    (tmp_path / "chips.yaml").write_text(f"fpga: {chip}")
    assert "network_gbit_per_s" in refusal(
        "llama3-8b", "--hardware", str(tmp_path / "chips.yaml"), "--on", "fpga:4"
    )


def test_a_model_that_fits_nowhere_is_told_how_many_chips_it_needs(plan, refusal):
    needed = refusal("llama3-70b", "--on", "h100:8").split("--on ")[1].rstrip(".\n")
    assert plan("llama3-70b", "--on", needed)["fits"]


def test_a_hundred_thousand_chips_are_planned_without_jax(tmp_path):
    (tmp_path / "jax.py").write_text("raise SystemExit('imported JAX')")
    done = meshrun("plan", "llama3-405b", "--on", "h100:100000", env={"PYTHONPATH": str(tmp_path)})
    assert "That changes what the model learns." in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--on h10:8", "Did you mean h100?"),
        ("--on v5e:24", "The nearest are v5e:16 and v5e:32"),
        ("--on h100:12", "The nearest are h100:8 and h100:16"),
        ("--on h100", "such as h100:512"),
        ("--on h100:1000000", "up to 999,999"),
        ("--on cerebras:4", "JAX has no back end for cerebras-cs-2"),
        ("--on mi300x:64", "No network_gbit_per_s is known for mi300x. Give it"),
        ("--on h100:8 --assume wats=3", "Did you mean watts?"),
        ("--on h100:8 --assume watts=nan", "watts"),
        ("--on v5e --slices 2 --deadline 30d", "Leave --slices out"),
        ("--on v5e --slices 2 --budget 250k", "Leave --slices out"),
        ("--on h100:8 --tokens lots", "write it as 15T"),
        ("--on h100:8 --hardware absent.yaml", "Cannot read absent.yaml"),
        ("--on h100:8 --calibrate absent.json", "absent.json"),
        ("model.vocab_size=null --on h100:8", "opens no tokenizer"),
    ],
)
def test_bad_input_gets_one_message(refusal, words, message):
    assert message in refusal("llama3-8b", *words.split())


def test_the_runs_own_length_is_used_or_asked_for(plan, refusal):
    on = "llama3-8b", "--on", "h100:64"
    assert plan(*on, "run.tokens=1.5T")["tokens"] == 1.5e12
    assert plan(*on, "run.tokens=1.5T", "--tokens", "2B")["tokens"] == 2e9
    by_epochs = *on, "data.train=corpus", "run.epochs=3"
    assert "For days and cost, give --tokens" in " ".join(plan(*by_epochs)["notes"])
    assert "opens no data to count run.epochs=3" in refusal(*by_epochs, "--deadline", "30d")
