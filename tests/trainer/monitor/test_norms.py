"""`log.norms`, against NumPy on the weights themselves."""

import jax
import numpy as np
import pytest

from meshrun.journal.report.norms import norm_maps
from meshrun.journal.report.runs import read_runs
from meshrun.models.trees import flat
from meshrun.sharding.placement import to_stored
from meshrun.trainer import train
from tests.journal.test_report import write_run
from tests.support import packed_batch, scalar, step_of

# A first step of plain descent tells the gradient.
DESCENT = (
    "optimizer={name: sgd, lr: 0.5, warmup_steps: 0, weight_decay: 0, clip_norm: null, schedule: constant}"
)
UNLIKE = (
    "model={family: deepseek_v3, layers: 3, dense_layers: 1, d_model: 32, heads: 4, mlp_dim: 48, experts: 4}"
)
slow, integration = pytest.mark.slow, pytest.mark.integration


def by_part(tree, definition):
    squares = {"layers": np.zeros(definition.config.layers)}
    for path, x in flat(tree).items():
        if path[0] != "stack":
            squares[path[0]] = squares.get(path[0], 0) + np.sum(np.float64(x) ** 2)
        elif path not in definition.states:
            for layer, weight in zip(definition.layers_of(path), x, strict=True):
                squares["layers"][layer] += np.sum(np.float64(weight) ** 2)
    return {part: np.sqrt(each) for part, each in squares.items()}


@pytest.mark.parametrize(
    ("devices", "keys"),
    [
        (1, ["model.layers=3"]),
        pytest.param(
            4, ["model.layers=5", "mesh={stage: 2, tensor: 2}", "step.interleave=2"], marks=integration
        ),
        pytest.param(2, ["model.lora={rank: 2}", "step.offload_optimizer=true"], marks=slow),
        pytest.param(
            2, [UNLIKE, "model.vocab_size=250", "mesh={data: 2}", "step.microbatches=2"], marks=slow
        ),
    ],
)
def test_they_are_those_of_each_layers_arrays(devices, keys):
    step = step_of(DESCENT, "log.norms=true", *keys, devices=devices)
    state = step.initial_state()
    before = jax.tree.map(np.array, to_stored(step.placements.params, state.params))
    state, metrics = step.jitted(state, packed_batch(step.config), step.initial_frozen())
    after, row = jax.device_get(to_stored(step.placements.params, state.params)), step.logged(1, metrics)
    change = jax.tree.map(np.subtract, after, before)
    trees = {"weight": after, "update": change, "grad": jax.tree.map(lambda x: x / 0.5, change)}
    expected = {
        f"{kind}_norm/{part}": norm
        for kind, tree in trees.items()
        for part, norm in by_part(tree, step.model.definition).items()
    }
    assert {name for name in row if "_norm/" in name} == expected.keys()
    for name, norm in expected.items():
        np.testing.assert_allclose(row[name], norm, rtol=1e-3, err_msg=name)


def test_they_can_be_turned_on_at_a_resume_and_change_no_loss():
    keys = "log.every=2", "optimizer.decay_steps=7"
    plain = train(scalar(*keys, "run.dir=plain", "run.steps=7")).metrics
    train(scalar(*keys, "run.dir=run", "run.steps=2"))
    rows = train(scalar(*keys, "run.dir=run", "run.steps=7", "log.norms=true")).metrics
    assert [row["loss"] for row in rows] == [row["loss"] for row in plain]
    assert [row["step"] for row in rows if "update_norm/parts" in row] == [4, 6, 7]
    assert [row["grad_norm/parts"] for row in rows[1:]] == pytest.approx(
        [row["grad_norm"] for row in rows[1:]]
    )


def test_the_report_keeps_a_spike_and_a_nan_among_80_layers(tmp_path):
    layers = [None] * 100 + [[1.0] * 80 for _ in range(900)]
    gradients = [each and [*each] for each in layers]
    gradients[503][17], gradients[700][79] = 1000.0, None
    columns = {"weight_norm/layers": layers, "grad_norm/layers": gradients, "update_norm/layers": layers}
    columns |= {name.replace("layers", "embedding"): [x and 1.0 for x in layers] for name in columns}
    maps = {
        title: figure
        for title, _, figure in norm_maps(read_runs([write_run(tmp_path / "a", [1] * 1000, **columns)]))
    }
    sizes, broken = maps["Gradient norms"].data
    assert sizes.z.shape == (81, 180)
    ((row, column),) = np.argwhere(sizes.z > 0)
    assert (sizes.y[row], sizes.x[column], sizes.z[row, column]) == ("layer 17", 5010, pytest.approx(3))
    assert [(broken.y[row], broken.x[column]) for row, column in np.argwhere(broken.z == 1)] == [
        ("layer 79", 7010)
    ]
