"""`module:name` for optimisers and schedules."""

import jax
import numpy as np
import optax
import pytest

from meshrun.checkpointing.tiers import from_host, to_host
from meshrun.configs import InputError
from meshrun.planner import plan
from meshrun.sharding.placement import to_stored
from meshrun.trainer import train
from tests.support import (
    SCALAR,
    assert_trees_close,
    assert_trees_equal,
    losses,
    packed_batch,
    scalar,
    step_of,
    tiny,
)


def after(steps, *keys, devices=1):
    step = step_of("model.layers=1", "optimizer.warmup_steps=0", *keys, devices=devices)
    state, seen = step.initialise(), []
    for _ in range(steps):
        state, metrics = step.jitted(state, packed_batch(step.config))
        seen.append(jax.device_get(metrics))
    return to_stored(step.placements, state, consume=True), seen


def test_optaxs_adamw_moves_as_the_built_in_one():
    keys = "optimizer.warmup_steps=2", "optimizer.clip_norm=0.1"
    plugged, built_in = after(4, *keys, "optimizer.name=mine:adamw")[0], after(4, *keys)[0]
    assert_trees_close(plugged.params, built_in.params, atol=1e-6)


def test_the_schedule_reaches_the_optimiser_and_clipping_comes_first():
    keys = "optimizer={name: 'mine:sgd', schedule: 'mine:inverse', lr: 0.5, clip_norm: 0.01}"
    (first, _), (second, metrics) = after(1, *SCALAR, keys), after(2, *SCALAR, keys)
    assert [each["lr"] for each in metrics] == [0.5 * 6, 0.5 * 5 / 2]
    moved = optax.tree.norm(optax.tree.sub(second.params, first.params))
    assert moved == pytest.approx(0.01 * 1.25, rel=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("whole_stack", marks=pytest.mark.integration),
        pytest.param("awkward", marks=pytest.mark.slow),
    ],
)
def test_statistics_of_a_whole_stack_are_the_same_in_a_pipeline(name):
    keys = f"optimizer.name=mine:{name}", "model.layers=3"
    spread = "mesh={data: 2, stage: 2}", "step={interleave: 2, shard_optimizer: true}"
    assert_trees_close(after(2, *keys, *spread, devices=4)[0].params, after(2, *keys)[0].params, atol=1e-5)


@pytest.mark.parametrize("name", ["mine:accumulating", "mine:line_search", "optax:lamb"])
def test_wrappers_line_searches_and_optaxs_own_names_learn(name):
    _, metrics = after(5, *SCALAR, f"optimizer.name={name}")
    assert metrics[-1]["loss"] < metrics[0]["loss"] - 0.001


def test_any_state_is_saved_and_resumes_bitwise(capsys):
    keys = "optimizer.name=mine:awkward", "optimizer.schedule=constant"
    straight = train(scalar(*keys, "run={dir: straight, steps: 4}"))
    for steps in (2, 4):
        resumed = train(scalar(*keys, f"run={{dir: resumed, steps: {steps}}}"))
    assert_trees_equal(
        *(jax.tree.map(np.float64, jax.device_get(each.state)) for each in (resumed, straight))
    )
    assert "betas and eps have no effect on mine:awkward" in capsys.readouterr().err

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="optimiser has changed"):  # noqa: PT012
        patch.setattr("mine.awkward", optax.adam)
        train(scalar(*keys, "run={dir: resumed, steps: 5}"))

    np.savez("shards.npz", **to_host(resumed.state))
    again = from_host(np.load("shards.npz"), resumed.state)
    assert jax.tree.all(jax.tree.map(np.array_equal, again, resumed.state))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("optimizer.name=lion", "lion is unknown. Use one of adamw, .* or module:name"),
        ("optimizer.schedule=cos", "cos is unknown. Use one of cosine, .* or module:name"),
        ("optimizer.name=absent:make", "No module named 'absent'"),
        ("optimizer.name=mine:nothing", "returned a NoneType. Return an Optax transformation"),
        ("optimizer.schedule=mine:nothing", "returned a NoneType. Return a function"),
        (
            "optimizer.schedule=optax:linear_schedule",
            "Name a function of one argument, the optimizer section",
        ),
    ],
)
def test_a_bad_one_is_refused_before_the_folder_holds_a_run(key, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(scalar(key, f"run.dir={tmp_path}"))
    assert (list(tmp_path.rglob("*.*")), losses(tmp_path)) == ([], [])


def test_a_plan_says_what_it_assumes_of_the_state():
    (planned,) = plan(tiny("optimizer.name=mine:sgd"), "h100:1")
    assert any("mine:sgd is counted as AdamW's" in note for note in planned["notes"])
