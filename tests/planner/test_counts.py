from types import SimpleNamespace

import pytest

from meshrun.configs import load_config
from meshrun.planner.chips import peak_flops
from meshrun.planner.counts import flops_per_token, parameters
from meshrun.trainer.monitor.gauges import speed_metrics
from tests.support import step_of


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("gpt2-124m", 124_439_808),
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("llama3-405b", 405_853_388_800),
        ("mixtral-8x7b", 46_702_792_704),
        ("deepseek-v3", 671_026_419_200),
        ("gpt-oss-120b", 116_829_156_672),
        ("qwen3.5-35b-a3b", 34_660_610_688),
        ("qwen3.5-0.8b", 752_393_024),
        ("gemma4-e2b", 4_628_569_379),
        ("palm-540b", pytest.approx(540.35e9, rel=1e-3)),
        ("gpt3-175b", pytest.approx(174.6e9, rel=1e-3)),
    ],
)
def test_presets_have_the_published_number_of_parameters(preset, published):
    assert parameters(load_config(preset).model) == published


def test_flops_are_six_for_each_weight_plus_half_of_full_attention():
    model = load_config("llama3-8b").model
    multiplied = 8_030_261_248 - 128_256 * 4096 - 65 * 4096
    assert flops_per_token(model, 8192) == 6 * multiplied + 12 * 32 * 4096 * 8192 / 2


@pytest.mark.parametrize(
    "family",
    [
        "family: llama, kv_heads: 2, mlp_dim: 2816",
        pytest.param("family: gpt2", marks=pytest.mark.slow),
        pytest.param("family: bert", marks=pytest.mark.slow),
    ],
)
def test_flops_are_those_that_xla_counts_in_an_unrolled_step(family):
    model = f"model={{layers: 2, d_model: 1024, heads: 8, vocab_size: 1024, {family}}}"
    unrolled = step_of(model, "data.seq_len=512", "step.scan=false")
    counted = unrolled.compile().cost_analysis()["flops"] / unrolled.config.data.tokens_per_step
    assert flops_per_token(unrolled.config.model, 512) == pytest.approx(counted, rel=0.03)


@pytest.mark.parametrize(
    ("kind", "tflops"),
    [
        ("TPU v5 lite", 197),
        ("TPU v5", 459),
        ("TPU7x", 2307 / 2),
        ("NVIDIA H100 80GB HBM3", 989),
        ("cpu", None),
    ],
)
def test_peak_rates_are_dense_and_per_device(kind, tflops):
    assert peak_flops(kind) == (tflops and tflops * 1e12)


def test_speed_counts_each_token_once_on_any_mesh():
    config = load_config("llama3-8b", ["data={seq_len: 16, batch_size: 4}", "mesh={tensor: 2, context: 2}"])
    row = speed_metrics(config, [SimpleNamespace(device_kind="TPU v5 lite")] * 4, step=3, seconds=0.5)
    assert (row["tokens"], row["tokens_per_s"]) == (192, 128)
    assert row["mfu"] == pytest.approx(128 * 6 * 7.505e9 / (4 * 197e12), rel=1e-3)
