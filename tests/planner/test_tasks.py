"""Teachers, references and sampling in a plan."""

import json

import pytest

from meshrun.planner.memory import GIB

# Llama 3 8B and 70B, by their published sizes.
STUDENT, HEAD, TEACHER = 7.505e9, 128_256 * 4096, 69.5e9
ROWS = ["llama3-8b", "data={seq_len: 2048, batch_size: 64}"]
FIXED = ["mesh={fsdp: 16}", "--keep-layout", "--on", "h100:16"]
GRPO = "task={name: grpo, rewards: [exact_match], max_tokens: 1024}"


@pytest.fixture
def distill(tmp_path):
    def keys(**changes):
        shape = {
            "num_hidden_layers": 80,
            "hidden_size": 8192,
            "intermediate_size": 28_672,
            "vocab_size": 128_256,
        }
        heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | shape | heads | changes))
        return "task.name=distill", f"task.teacher={tmp_path}"

    return keys


def flops_a_token(found):
    return found["mfu"] * 989e12 / found["tokens_per_s_per_chip"]


def test_a_teacher_takes_two_bytes_a_weight_and_a_forward_pass(plan, distill):
    alone, found = plan(*ROWS, *FIXED), plan(*ROWS, *distill(), *FIXED)
    forward = 2 * TEACHER + 2 * 80 * 2048 * 8192
    assert flops_a_token(found) - flops_a_token(alone) == pytest.approx(forward, rel=1e-3)
    assert 1 < (found["memory_gib"] - alone["memory_gib"]) / (2 * 70.55e9 / 16 / GIB) < 1.3
    at_peak = forward * 64 * 2048 / 16 / 989e12
    assert 0.4 < at_peak / found["step_parts_seconds"]["teacher"] < 0.8


def test_only_meshes_that_suit_the_teacher_are_listed(plan, distill):
    def widths(*keys):
        found = plan("llama3-8b", "data={seq_len: 2048, batch_size: 8}", *keys, "--on", "h100:8")
        return {each["mesh"]["tensor"] for each in found["layouts"]}

    odd = distill(num_hidden_layers=4, hidden_size=1152, num_attention_heads=9, num_key_value_heads=3)
    assert (widths(*odd), widths() > {1}) == ({1}, True)


def test_sampling_reads_the_weights_and_the_cache_for_each_token(plan):
    found = plan(*ROWS, GRPO, *FIXED)
    read = 2 * 8.03e9 + 4 * 1536 * 32 * 2 * 1024 * 2  # Four rows on a chip, three quarters full on average.
    assert found["step_parts_seconds"]["sampling"] == pytest.approx(1024 * read / 3350e9, rel=0.01)
    parts = found["memory_parts_gib"]
    held = (2 * 8.03e9 + 4 * 2048 * 32 * 2 * 1024 * 2) / GIB
    assert parts["sampling"] + parts["gradients"] + parts["activations"] == pytest.approx(held, rel=1e-3)
    assert found["bound_by"] == "sampling"
    assert any("rewards is not counted" in note for note in found["notes"])


def test_grpo_counts_its_reference_and_updates_and_the_head_only_on_completions(plan):
    once, more = plan(*ROWS, GRPO, *FIXED), plan(*ROWS, GRPO, "task.beta=0.04", "task.updates=2", *FIXED)
    forward = 2 * (STUDENT - HEAD / 2) + 2 * 32 * 2048 * 4096
    assert [*map(flops_a_token, (once, more))] == pytest.approx([3 * forward, 2 * 4 * forward], rel=1e-3)
    assert more["memory_parts_gib"]["weights"] == pytest.approx(2 * once["memory_parts_gib"]["weights"])
    assert more["step_parts_seconds"]["compute"] > 2.3 * once["step_parts_seconds"]["compute"]
    assert more["step_parts_seconds"]["sampling"] == once["step_parts_seconds"]["sampling"]
