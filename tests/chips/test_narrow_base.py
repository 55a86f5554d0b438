"""LoRA on a narrow base, by NVIDIA's real compiler. No GPU is needed."""

import pytest

from meshrun.configs import load_config
from meshrun.diagnostics.aot import compile_report, compile_step, step_on
from meshrun.diagnostics.collectives import find_collectives
from meshrun.diagnostics.hlo import parse
from meshrun.planner.cluster import compilable

pytestmark = pytest.mark.chips


@pytest.mark.parametrize(("base", "most_gib"), [("bf16", 20), ("nf4", 10)])
def test_llama_3_8b_loads_and_trains_on_a_small_gpu(base, most_gib):
    keys = [f"model.lora={{rank: 16, base: {base}}}", "data.seq_len=2048", "data.batch_size=1"]
    report = compile_report(load_config("llama3-8b", keys), compilable("h100:1"))
    peaks = report["peak_gib"], report["load_peak_gib"]
    assert report["state_gib"]["weights"] < min(peaks) <= max(peaks) <= most_gib


def test_codes_are_gathered_and_experts_take_adapters():
    keys = [
        "model={family: qwen3_moe, layers: 4, d_model: 1024, heads: 8, mlp_dim: 512, experts: 32, vocab_size: 256}",
        "model.lora={rank: 8, base: nf4, targets: [experts]}",
        *("data={seq_len: 512, batch_size: 4}", "step.remat=full", "mesh={fsdp: 4}"),
    ]
    step, compiler = step_on(load_config("quickstart", keys), compilable("h100:4"))
    found = find_collectives(parse(compile_step(step, compiler).text), step.model.layout)
    gathered = sum(each.bytes * use.per_step for each, use in found.items() if each.kind == "all-gather")
    weights = 4 * (4 * 1024 + 3 * 32 * 512) * 1024
    # Forward and backward. Scales and adapters make up the rest.
    assert 0.5 < gathered / weights / 2 < 0.75
