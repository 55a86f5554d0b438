import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from meshrun.configs import InputError
from meshrun.models.compute import choose_compute
from meshrun.runtime.xla_options import compiler_options
from meshrun.sharding.layout import Layout
from meshrun.trainer.state import GROWTH_STEPS, LossScale
from tests.support import assert_trees_equal, packed_batch, random_weights, step_of, tiny

CHIPS = {
    "v100": SimpleNamespace(platform="gpu", device_kind="Tesla V100-SXM2-32GB", compute_capability="7.0"),
    "t4": SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5"),
    "a100": SimpleNamespace(platform="gpu", device_kind="NVIDIA A100-SXM4-80GB", compute_capability="8.0"),
    "h100": SimpleNamespace(platform="gpu", device_kind="NVIDIA H100 80GB HBM3", compute_capability="9.0"),
    "rtx": SimpleNamespace(platform="gpu", device_kind="NVIDIA RTX PRO 6000", compute_capability="12.0"),
    "mi300x": SimpleNamespace(platform="gpu", device_kind="AMD Instinct MI300X", compute_capability="gfx942"),
    "v5e": SimpleNamespace(platform="tpu", device_kind="TPU v5 lite"),
    "cpu": SimpleNamespace(platform="cpu", device_kind="cpu"),
}


def choose(chip, *overrides):
    config = tiny("data.seq_len=128", *overrides)
    return choose_compute(config, Layout.abstract(config.mesh_on(1), CHIPS[chip]))


@pytest.mark.parametrize(
    ("chip", "dtype", "attention"),
    [
        ("v100", jnp.float16, "xla"),
        ("t4", jnp.float16, "xla"),
        ("a100", jnp.bfloat16, "pallas"),
        ("mi300x", jnp.bfloat16, "xla"),
        ("v5e", jnp.bfloat16, "splash"),
        ("cpu", jnp.float32, "xla"),
    ],
)
def test_auto_follows_the_chip(chip, dtype, attention):
    compute, _ = choose(chip)
    assert (compute.dtype, compute.attention) == (dtype, attention)


@pytest.mark.parametrize(
    ("chip", "override", "note"),
    [
        ("h100", "step.precision=fp8", None),
        ("v5e", "step.precision=int8", None),
        ("a100", "step.precision=fp8", "no fp8 matrix unit, so it is emulated"),
        ("h100", "step.precision=fp4", "emulated"),
        ("cpu", "step.precision=int8", "emulated"),
        ("v5e", "data.seq_len=100", "data.seq_len=100 to be a multiple of 128"),
        ("h100", "model.head_dim=1024", "slow path"),
        ("h100", "model.family=mixtral", None),
    ],
)
def test_what_is_slower_than_expected_is_said_once(chip, override, note):
    _, notes = choose(chip, override)
    assert [note in each for each in notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("chip", "override"),
    [
        ("v5e", "step.precision=fp16"),
        ("t4", "step.attention=cudnn"),
        ("rtx", "step.attention=cudnn model.head_dim=256"),
    ],
)
def test_what_a_chip_cannot_do_is_refused(chip, override):
    with pytest.raises(InputError, match="Use step"):
        choose(chip, *override.split())


def test_a_gpu_without_a_grouped_kernel_says_what_that_costs():
    assert "every token through every expert" in choose("v100", "model.family=mixtral")[1][-1]


def test_compiler_options_leave_the_users_own_alone(monkeypatch):
    ours = compiler_options(CHIPS["h100"], 8)
    assert ours["xla_gpu_enable_latency_hiding_scheduler"]
    jax.jit(jnp.sin, compiler_options=ours).lower(
        1.0
    ).compile()  # XLA refuses an option that it doesn't know.
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_latency_hiding_scheduler=false")
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--noxla_enable_async_all_gather")
    assert "xla_gpu_enable_latency_hiding_scheduler" not in compiler_options(CHIPS["h100"], 8)
    assert "xla_enable_async_all_gather" not in compiler_options(CHIPS["v5e"], 8)


@pytest.mark.parametrize(
    ("precision", "family", "mesh", "error"),
    [
        ("fp16", "gpt2", "{}", 0.01),
        ("bf16", "llama", "{stage: 2}", 0.08),
        ("bf16 step.reduce_in_f32=true", "llama", "{fsdp: 2}", 0.08),
        pytest.param("int8", "mixtral", "{stage: 2}", 0.2, marks=pytest.mark.slow),
        ("fp8", "llama", "{tensor: 2}", 0.3),
        ("fp4", "llama", "{}", 0.7),
    ],
)
def test_gradients_in_low_precision_stay_near_those_in_float32(precision, family, mesh, error):
    exact = step_of(f"model.family={family}")
    coarse = step_of(
        f"model.family={family}",
        *f"step.precision={precision}".split(),
        f"mesh={mesh}",
        devices=1 + (":" in mesh),
    )
    params, batch = random_weights(exact)[0], packed_batch(exact.config)
    expected, actual = (
        jax.device_get(
            p.model.jit(p.objective.gradients)(jax.device_put(params, p.model.layout.sharding()), batch, 0)[1]
        )
        for p in (exact, coarse)
    )
    assert error / 30 < optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected) < error


def test_float16_backs_off_from_an_overflow_without_calling_it_divergence():
    ours = step_of("step.precision=fp16", "optimizer.warmup_steps=0")
    state, batch = ours.initialise(), packed_batch(ours.config)
    first = jax.tree.map(np.array, state.params)
    state = dataclasses.replace(state, loss_scale=LossScale(jnp.float32(2**24), jnp.int32(5)))
    state, metrics = ours.jitted(state, batch)
    assert (metrics["loss_scale"], state.loss_scale.value, state.loss_scale.calm_steps) == (2**24, 2**23, 0)
    assert state.health.skipped == 0
    assert_trees_equal(state.params, first)
    while not np.isfinite(metrics["grad_norm"]):
        state, metrics = ours.jitted(state, batch)
    assert 2**10 < state.loss_scale.value < 2**23
    assert (state.params["norm"]["scale"] != 1).all()


def test_the_scale_doubles_after_a_calm_stretch_and_never_falls_below_one():
    assert LossScale(8.0, GROWTH_STEPS - 2).after(False) == (8, GROWTH_STEPS - 1)
    assert LossScale(8.0, GROWTH_STEPS - 1).after(False) == (16, 0)
    assert LossScale(1.0, 0).after(True) == (1, 0)
