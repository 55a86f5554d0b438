"""`optimizer.groups` and `optimizer.ema`."""

import json

import jax
import numpy as np
import pytest

from meshrun.cli.main import run
from meshrun.common.errors import InputError
from meshrun.inference import load
from meshrun.models.trees import dotted, flat
from meshrun.sharding.placement import to_stored
from meshrun.trainer import train
from tests.support import losses, packed_batch, rows, step_of, tensors, tiny, write_documents

GROUPS = (
    "optimizer.groups=[{match: '*embedding*', lr_scale: 10}, {match: '*.mlp.*', layers: [1, 2], frozen: true}, "
    "{match: '*norm*', weight_decay: 0.5}, {layers: [0], lr_scale: 0.25, weight_decay: 0}]"
)


@pytest.mark.parametrize(
    "layout",
    [[], pytest.param(["mesh={stage: 2, fsdp: 2}", "step.interleave=2"], marks=pytest.mark.integration)],
    ids=["one device", "pipeline"],
)
def test_each_layer_moves_by_its_groups_rate_and_decay(layout):
    keys = ["model.layers=4", "optimizer={name: sgd, lr: 0.1, warmup_steps: 0, clip_norm: 0.01}"]
    plain, step = step_of(*keys), step_of(*keys, GROUPS, *layout, devices=4 if layout else 1)
    state, batch = plain.initial_state(), packed_batch(step.config)
    gradients = plain.model.jit(plain.objective.gradients)(state.params, batch, state.step)[1]
    state, metrics = step.model.jit(step.train_step)(step.initial_state(), batch)
    before, gradients, after = (
        {dotted(path): np.asarray(x) for path, x in flat(tree).items()}
        for tree in (plain.initial_state().params, gradients, to_stored(step.placements.params, state.params))
    )

    def scale_and_decay(name, layer):
        if "embedding" in name:
            return 10, 0.1
        if ".mlp." in name and layer in (1, 2):
            return 0, 0
        if "norm" in name:
            return 1, 0.5
        return (0.25, 0) if layer == 0 else (1, 0.1)

    parts = [(name, layer) for name in before for layer in (range(4) if "stack" in name else [...])]
    norm = np.sqrt(sum((gradients[n][at] ** 2).sum() for n, at in parts if scale_and_decay(n, at)[0]))
    assert metrics["grad_norm"] == pytest.approx(norm, rel=1e-5)
    for name, layer in parts:
        (scale, decay), weight = scale_and_decay(name, layer), before[name][layer]
        change = -0.1 * scale * (gradients[name][layer] * 0.01 / norm + decay * weight)
        np.testing.assert_allclose(
            after[name][layer] - weight, change, rtol=1e-3, atol=2e-8 if scale else 0, err_msg=name
        )


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("[{match: embedding}]", "gets no weight.*embedding.weight"),
        ("[{match: '*'}, {match: '*head*', lr_scale: 2}]", r"groups\.1 .* gets no weight"),
        ("[{layers: [2]}]", "layers are 0 to 1"),
        ("[{frozen: true}]", "freezes every weight"),
        ("[{match: '*head*', frozen: true, lr_scale: 2}]", "is frozen"),
    ],
)
def test_groups_that_cannot_be_meant_are_refused(groups, message):
    with pytest.raises(InputError, match=message):
        step_of(f"optimizer.groups={groups}")


def test_the_average_weighs_each_step_by_its_age():
    step = step_of("optimizer.ema=0.5")
    state, compiled, history = step.initial_state(), step.compile(), []
    for seed in range(4):
        state, _ = compiled(state, packed_batch(step.config, seed), {}, step.rates(state.step))
        history.append(np.array(state.params["head"]["weight"]))
    expected = np.average(history, 0, [1, 2, 4, 8])
    np.testing.assert_allclose(jax.device_get(state.ema["head"]["weight"]), expected, atol=1e-7)


@pytest.mark.integration
def test_the_average_resumes_and_is_evaluated_sampled_and_exported(tmp_path, capsys):
    write_documents(tmp_path / "text.jsonl")
    keys = [
        f"data.train={tmp_path}/text.jsonl",
        "data.eval=0.2",
        "model.layers=3",
        "optimizer.ema=0.9",
        GROUPS,
    ]
    keys += ["task.z_loss=0.01", "model.qk_norm=true", "optimizer.decay_steps=6", "mesh={data: 4, fsdp: 2}"]
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    train(tiny(*keys, f"run.dir={whole}"))
    for steps in (3, 6):
        train(tiny(*keys, f"run.dir={halves}", f"run.steps={steps}"))
    assert losses(halves) == losses(whole)

    def loss_of(*words):
        capsys.readouterr()
        assert run(["eval", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["loss"]

    last = rows(whole / "metrics.jsonl")[-1]
    assert loss_of(whole, "--ema") == pytest.approx(last["eval_ema_loss"], rel=1e-5)
    assert loss_of(whole) == pytest.approx(last["eval_loss"], rel=1e-5)
    assert abs(last["eval_ema_loss"] - last["eval_loss"]) > 0.1
    for folder in (whole, halves):
        assert run(["export", str(folder), f"{folder}-hf", "--ema"]) == 0
    np.testing.assert_equal(tensors(tmp_path / "whole-hf"), tensors(tmp_path / "halves-hf"))
    exported, averaged = (
        each.score(["mesh"], [" run"]) for each in (load(f"{whole}-hf"), load(whole, ema=True))
    )
    assert averaged[0].logprob == pytest.approx(exported[0].logprob, rel=1e-5)
    assert run(["sample", f"{whole}-hf", "--ema"]) == 2
    assert "no average" in capsys.readouterr().err
