"""Stacks of unlike layers, and the state that a step updates without a gradient."""

import random

import jax
import numpy as np
import pytest

from meshrun.common.errors import InputError
from meshrun.configs.model.groups import group_layers
from meshrun.models.context import Context
from meshrun.sharding.placement import shardings, to_stored
from meshrun.trainer import train
from tests.support import REFERENCES, assert_trees_equal, logits_of, opened, packed_batch, rows, step_of, tiny

BALANCED = ["model.family=deepseek_v3", "model.layers=4", "model.experts=4", "model.bias_rate=0.25"]


def described(kinds):
    return [
        (group.repeats, {run.name: run.layers for run in group.runs}) for group in group_layers(tuple(kinds))
    ]


def test_groups_are_those_that_checkpoints_are_stored_by():
    assert described("aaa") == [(3, {"a": (0, 1, 2)})]
    assert described("abbb") == [(1, {"a": (0,)}), (3, {"b": (1, 2, 3)})]
    assert described("aabaaba") == [(2, {"a": (0, 1, 3, 4), "b": (2, 5)}), (1, {"a_2": (6,)})]


def test_groups_run_any_layers_once_and_in_order():
    rng = random.Random(0)
    for _ in range(300):
        kinds = tuple(
            kind for _ in range(3) for kind in rng.choices("abc", k=rng.randint(1, 4)) * rng.randint(1, 4)
        )
        groups = group_layers(kinds)
        order = [
            (layer, run.kind)
            for group in groups
            for repeat in range(group.repeats)
            for run in group.runs
            for layer in run.layers[repeat * run.length :][: run.length]
        ]
        assert order == list(enumerate(kinds))
        names = [run.name for group in groups for run in group.runs]
        assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("qwen3_5_moe", marks=pytest.mark.integration),
        "phi3",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "gemma4",
                "gemma4-experts",
                "deepseek_v3",
                "glm4_moe",
                "gpt_oss",
                "olmo3",
                "smollm3",
            )
        ),
    ],
)
def test_packed_documents_are_each_as_alone(name):
    """The references' delta nets forget slowly, and one document is longer than Phi's original length."""
    ours, weights = opened(REFERENCES / name)
    documents = [np.random.default_rng(length).integers(50, size=(1, length)) for length in (2, 70, 2)]
    positions = np.concatenate([np.arange(each.size) for each in documents])[None]

    def packed(weights):
        model, context = ours.definition.bind(weights), Context(positions, (positions == 0).cumsum(1))
        return model.logits(model(np.concatenate(documents, 1), context)[0])

    short = logits_of(ours, weights, np.concatenate(documents[::2]))
    alone = np.concatenate([short[:1], logits_of(ours, weights, documents[1]), short[1:]], 1)
    np.testing.assert_allclose(ours.jit(packed)(weights), alone, atol=1e-5, rtol=1e-5)


def after_one_step(*overrides, devices=1):
    ours = step_of(*BALANCED, *overrides, devices=devices)
    batch = jax.device_put(packed_batch(ours.config), shardings(ours.objective.batch_shapes))
    state, metrics = ours.jitted(ours.initialise(), batch)
    assert not any(name.startswith("tally") for name in metrics)
    return to_stored(ours.placements, state).params["stack"]["block"]["mlp"]["router"]["balancing_bias"]


@pytest.mark.integration
def test_a_bias_moves_against_its_experts_load():
    ours = step_of(*BALANCED, "model.layers=2")
    batch, before = packed_batch(ours.config), ours.initialise()
    counts = ours.objective.eval_step(before.params, batch).metrics["tally/tokens"][1]
    assert counts.sum() == 2 * np.count_nonzero(batch["segments"])
    bias = ours.jitted(before, batch)[0].params["stack"]["block"]["mlp"]["router"]["balancing_bias"]
    np.testing.assert_array_equal(bias[0], 0.25 * np.sign(counts.mean() - counts))
    assert np.abs(bias).max() == 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "step"),
    [("{stage: 2, expert: 2}", "step.interleave=2"), ("{data: 2, context: 2}", "step.microbatches=2")],
)
def test_the_biases_are_the_same_on_any_mesh(mesh, step):
    assert_trees_equal(after_one_step(f"mesh={mesh}", step, devices=4), after_one_step())


@pytest.mark.slow
def test_a_run_with_biases_resumes_bitwise(tmp_path):
    def run(folder, steps):
        keys = [
            "model.layers=2",
            "optimizer.decay_steps=6",
            f"run.dir={tmp_path / folder}",
            f"run.steps={steps}",
        ]
        return train(tiny(*BALANCED, *keys)).state.params

    run("broken", 3)
    assert_trees_equal(run("broken", 6), run("whole", 6))
    loads = (
        [row["expert_load"] for row in rows(tmp_path / name / "metrics.jsonl")]
        for name in ("broken", "whole")
    )
    assert next(loads) == next(loads)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("family: qwen3_5, full_attention_layers: [4]", "layers are 0 to 3"),
        ("family: phi3, rope_scaling: {rope_type: linear, factor: 2}", "Use longrope"),
        ("family: deepseek_v3, experts: 4, expert_groups: 4", "twos or more"),
        ("family: gemma4, kv_shared_layers: 1", "leaves no layer"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        tiny(f"model={{layers: 4, {keys}}}")
