"""Stacks of unlike layers, and adapters."""

import math

import pytest

from meshrun.configs import load_config
from meshrun.configs.families import FAMILIES
from meshrun.planner.chips import catalogue
from meshrun.planner.layouts import Work

GIB = 2**30


@pytest.mark.parametrize("on", ["h100:4", "v5p:4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_planned(plan, family, on):
    model = f"model={{family: {family}, layers: 12, vocab_size: 512}}"
    found = plan("vit-fashion", "--on", on) if family == "vit" else plan("quickstart", model, "--on", on)
    assert found["fits"]
    assert 0 < found["mfu"] < 1
    assert all(0 <= part < math.inf for part in found["memory_parts_gib"].values())


def waiting(plan, axis, preset, *keys):
    found = plan(preset, *keys, "--on", "h100:8", "--keep-layout")
    return found["step_parts_seconds"]["communication"][axis]


def test_dense_layers_send_no_tokens_to_experts(plan):
    few, many = (
        waiting(plan, "expert", "deepseek-v3", "mesh={expert: 8}", f"model.dense_layers={dense}")
        for dense in (41, 1)
    )
    assert many / few == pytest.approx(3, rel=0.01)


def test_context_gathers_all_keys_but_only_trades_a_delta_nets_inputs(plan):
    def growth(full):
        keys = [f"model.full_attention_layers={full}", "data={seq_len: 65536, batch_size: 32}"]
        two, eight = (
            waiting(plan, "context", "qwen3.5-0.8b", *keys, f"mesh={{context: {n}, data: -1}}")
            for n in (2, 8)
        )
        return eight / two

    # A device gets 7 shards' keys in place of 1, or sends 7/8 of its own tokens in place of 1/2.
    assert growth([*range(24)]) == pytest.approx(7, rel=0.05)
    assert growth([]) == pytest.approx(7 / 4, rel=0.05)


@pytest.mark.parametrize(
    ("preset", "lora", "weights"),
    [
        ("llama3-8b", "rank: 16, targets: [all-linear]", 41_943_040),
        ("llama3-8b", "rank: 8, targets: [q_proj, v_proj]", 3_407_872),
        ("mixtral-8x7b", "rank: 1, targets: [experts]", 32 * 8 * 3 * (4096 + 14336)),
        ("deepseek-v3", "rank: 1, targets: [mlp]", 3 * (3 * (7168 + 18432) + 58 * (7168 + 2048))),
        ("qwen3.5-0.8b", "rank: 1, targets: [q_proj]", 6 * (1024 + 2 * 8 * 256)),
    ],
)
def test_adapters_are_counted_by_their_targets(preset, lora, weights):
    assert Work(load_config(preset, [f"model.lora={{{lora}}}"]), catalogue()["h100"]).trained == weights


@pytest.mark.parametrize("mesh", ["fsdp: 1", "fsdp: 2"])
def test_a_narrow_base_is_held_once_and_never_cast_whole(plan, mesh):
    chips, keys = int(mesh[-1]), ["data={seq_len: 2048, batch_size: 2}", f"mesh={{{mesh}}}", "--keep-layout"]
    tables, blocks = 2 * 128_256 * 4096, 32 * 218_103_808
    for base, size in ("bf16", 2), ("int8", 1.0625), ("nf4", 0.5625):
        found = plan("llama3-8b", f"model.lora={{rank: 16, base: {base}}}", *keys, "--on", f"h100:{chips}")
        parts = found["memory_parts_gib"]
        stored = 2 * tables + size * blocks + 4 * 41_943_040
        assert parts["weights"] == pytest.approx(stored / chips / GIB, rel=1e-3)
        assert parts["activations"] < 2 * blocks / chips / GIB


@pytest.mark.parametrize(
    ("preset", "chips", "mesh", "compiled"),
    [
        ("deepseek-v3", 1024, "fsdp: 256, tensor: 4", 49.7),
        ("gpt-oss-120b", 128, "data: 2, fsdp: 16, expert: 4", 41.8),
        ("qwen3.5-35b-a3b", 32, "fsdp: 32", 48.5),
        ("qwen3.5-0.8b", 8, "fsdp: 8", 27.7),
        ("gemma4-e2b", 8, "fsdp: 8", 41.4),
    ],
)
def test_presets_get_the_layout_and_memory_that_the_docs_compiled(plan, preset, chips, mesh, compiled):
    found = plan(preset, "--on", f"h100:{chips}")
    assert found["overrides"][0] == f"mesh={{{mesh}}}"
    assert found["memory_gib"] == pytest.approx(compiled, rel=0.15)
