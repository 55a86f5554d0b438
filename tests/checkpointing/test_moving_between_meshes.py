"""A run that moves to another mesh at every checkpoint is the run that stayed on one device."""

import shutil

import jax
import numpy as np
import pytest
from PIL import Image

from meshrun.trainer import train
from tests.sharding.test_layouts import MIXES, MODELS, model_keys
from tests.support import assert_trees_close, tiny, write_records

QUICK = [
    ["mesh={data: 2, stage: 2, expert: 2}", "step={interleave: 2, shard_optimizer: true}"],
    ["mesh={stage: 3, tensor: 2}", "step.offload_optimizer=true"],
    ["mesh={fsdp: 2, context: 2}"],
]
EVERY_MIX = [["mesh={" + ", ".join(f"{axis}: 2" for axis in mix) + "}"] for mix in MIXES]

RECORDS = {
    "sft": [{"prompt": f"{n}+{n}=", "completion": str(2 * n)} for n in range(64)],
    "dpo": [{"prompt": f"{n}+{n}=", "chosen": str(2 * n), "rejected": str(n + 100)} for n in range(64)],
}


def data_keys(family, folder):
    """For the tasks that cannot train on synthetic tokens."""
    if family == "vit":
        pictures = np.random.default_rng(0).integers(256, size=(48, 8, 8, 3), dtype=np.uint8)
        for n, pixels in enumerate(pictures):
            (label := folder / "images" / "abc"[n % 3]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(label / f"{n}.png")
        return [f"data.train={folder / 'images'}"]
    tasks = (task for task in RECORDS if f"task.name={task}" in MODELS[family])
    return [f"data.train={write_records(folder / 'records.jsonl', RECORDS[task])}" for task in tasks]


def runner(family, optimizer, tmp_path, monkeypatch):
    everything, keys = jax.devices(), [*model_keys(family), *data_keys(family, tmp_path)]

    def run(folder, steps, *overrides):
        # A large epsilon, because Adam blows rounding errors up where a gradient is zero, as a key's bias has.
        rule = f"optimizer={{name: {optimizer}, lr: 0.01, eps: 1e-4, warmup_steps: 0, schedule: constant}}"
        config = tiny(*keys, rule, f"run.dir={tmp_path / folder}", f"run.steps={steps}", *overrides)
        monkeypatch.setattr(jax, "devices", lambda *_: everything[: config.mesh.stated_devices])
        return train(config)

    return run


@pytest.mark.parametrize(
    ("family", "optimizer", "tour"),
    [
        ("gpt2", "adamw", QUICK),
        *((family, name, QUICK) for family in MODELS for name in ("adafactor", "muon") if family != "gpt2"),
    ],
)
@pytest.mark.slow
def test_a_tour_of_meshes(family, optimizer, tour, tmp_path, monkeypatch):
    run = runner(family, optimizer, tmp_path, monkeypatch)
    for stop, overrides in enumerate(tour, 1):
        moved = run("moved", 2 * stop, *overrides)
    stayed = run("stayed", 2 * len(tour))
    np.testing.assert_allclose(
        *([row["loss"] for row in each.metrics] for each in (moved, stayed)), rtol=1e-5
    )
    assert_trees_close(moved.state.params, stayed.state.params, atol=2e-4)
    assert "head" not in moved.state.params or family != "gpt2"


@pytest.mark.slow
def test_each_leg_of_a_tour_is_what_one_device_does_from_the_same_checkpoint(tmp_path, monkeypatch):
    """Two steps give training no time to amplify rounding, so the limits can be tight."""
    run = runner("mixtral", "adamw", tmp_path, monkeypatch)
    run("moved", 2)
    for stop, overrides in enumerate(EVERY_MIX, 2):
        shutil.copytree(tmp_path / "moved", tmp_path / f"leg{stop}")
        moved, stayed = run("moved", 2 * stop, *overrides), run(f"leg{stop}", 2 * stop)
        np.testing.assert_allclose(
            *([row["loss"] for row in each.metrics] for each in (moved, stayed)), rtol=1e-6
        )
        assert_trees_close(
            *((each.state.params, each.state.opt_state) for each in (moved, stayed)), atol=2e-6
        )
