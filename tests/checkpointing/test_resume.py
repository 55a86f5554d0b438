import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
import yaml

from meshrun.configs import InputError, load_config
from meshrun.journal import RunFolder
from meshrun.trainer import train
from meshrun.trainer.plan import plan_run
from tests.support import assert_trees_equal, kept_steps, losses, rows, scalar, tiny, write_documents


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A run of 12 steps with dropout, over several epochs, and one that stopped at step 5."""
    root = tmp_path_factory.mktemp("resume")
    write_documents(root / "a.jsonl", count=14)
    write_documents(root / "b.jsonl", seed=1)
    keys = [
        f"data.train={root}/a.jsonl",
        f"data.eval={root}/b.jsonl",
        "model.dropout=0.1",
        "optimizer={lr: 1e-3, warmup_steps: 10, decay_steps: 12}",
        "mesh={data: 4, fsdp: 2}",
        "checkpoint={every: 2, keep: 2, keep_every: 4}",
        "run.steps=12",
    ]
    unbroken = train(tiny(*keys, f"run.dir={root}/unbroken"))
    train(tiny(*keys, f"run.dir={root}/stopped", "run.steps=5"))
    return root, keys, unbroken


@pytest.fixture
def stopped(world, tmp_path):
    root, keys, _ = world
    shutil.copytree(root / "stopped", tmp_path / "run")
    return lambda *more: tiny(*keys, f"run.dir={tmp_path}/run", *more)


def test_the_run_folder_follows_the_contract(world):
    root, _, (state, metrics) = world
    run = root / "unbroken"
    assert metrics == rows(run / "metrics.jsonl")
    assert [(row["step"], row["tokens"]) for row in metrics] == [(step, 128 * step) for step in range(1, 13)]
    assert {"loss", "grad_norm", "lr", "step_seconds", "tokens_per_s", "mfu", "eval_loss"} <= metrics[
        -1
    ].keys()
    assert metrics[-1]["loss"] < metrics[0]["loss"] == pytest.approx(np.log(256), abs=0.1)
    assert [event["event"] for event in rows(run / "events.jsonl")] == ["start", *["save"] * 6, "end"]
    assert kept_steps(run) == [4, 8, 10, 12]
    assert load_config(run / "config.yaml").model.vocab_size == 256
    assert (run / "tokenizer.json").exists()
    assert_trees_equal(ocp.StandardCheckpointer().restore(run / "checkpoints/12")["params"], state.params)


def test_a_resumed_run_is_bitwise_the_unbroken_one_even_if_the_data_moved(world, stopped, tmp_path):
    root, _, unbroken = world
    shutil.copy(root / "a.jsonl", tmp_path / "moved.jsonl")
    state, metrics = train(stopped(f"data.train={tmp_path}/moved.jsonl"))
    assert_trees_equal(state, unbroken.state)
    assert [row["loss"] for row in metrics] == [row["loss"] for row in unbroken.metrics]
    assert metrics[5]["lr"] == pytest.approx(0.0005)


@pytest.mark.integration
def test_another_mesh_carries_on_from_before_an_unfinished_save(world, stopped, tmp_path):
    (tmp_path / "run/checkpoints/5/meshrun.json").unlink()
    (tmp_path / "run/checkpoints/6").mkdir()
    train(stopped("mesh={fsdp: 4, tensor: 2}", "step.microbatches=2", "data.eval=null"))
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(world[0] / "unbroken"), rtol=1e-5)
    assert [e["step"] for e in rows(tmp_path / "run/events.jsonl") if e["event"] == "restore"] == [4]


def test_a_branch_has_the_optimiser_state_and_data_position_of_its_checkpoint(world, tmp_path):
    root, keys, unbroken = world
    state, metrics = train(
        tiny(*keys, f"run.dir={tmp_path}", f"run.branch_from={root}/unbroken/checkpoints/8")
    )
    assert_trees_equal(state, unbroken.state)
    assert [row["step"] for row in metrics] == [9, 10, 11, 12]
    assert kept_steps(root / "unbroken") == [4, 8, 10, 12]


def test_a_finished_run_trains_no_further(stopped):
    state, metrics = train(stopped("run.steps=5"))
    assert (state.step, len(metrics)) == (5, 5)


def test_extending_a_run_keeps_its_schedule(tmp_path):
    first = train(
        scalar(f"run.dir={tmp_path}", "run.steps=4", "checkpoint.every=0s", "checkpoint.keep=9")
    ).metrics
    assert kept_steps(tmp_path) == [1, 2, 3, 4]
    second = train(scalar(f"run.dir={tmp_path}", "run.steps=6")).metrics
    assert second[:4] == first
    assert [row["lr"] for row in second[3:]] == pytest.approx([0.0055, 0.001, 0.001])
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["optimizer"]["decay_steps"] == 4


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (["model.layers=3", "model.mlp_dim=64"], r"model.layers was 2, now 3; model.mlp_dim was 48, now 64"),
        (["optimizer.name=sgd"], "optimizer.name"),
        (["run.seed=1"], "run.seed"),
        (["data.batch_size=16"], "set 'data.batch_size={0: 8, 5: 16}'"),
        (["data.batch_size={0: 8, 4: 16}"], "data.batch_size"),
        (["data.seq_len=32", "model.rope_theta=5e5"], "rope_theta was .*data.seq_len was 16.*branch"),
        (["data.tokenizer=chars"], "data.tokenizer"),
        (["data.train=ROOT/b.jsonl"], "the text of data.train"),
        (["data.eval=0.1"], "data.eval holds out"),
        (["data.train=[ROOT/a.jsonl, {path: ROOT/b.jsonl, weight: {4: 1}}]"], "weights for steps 1 to 5"),
        (["run.steps=3"], "already at step 5"),
    ],
)
def test_a_changed_past_is_refused_and_nothing_is_touched(world, stopped, tmp_path, changes, named):
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=named):
        train(stopped(*(change.replace("ROOT", str(world[0])) for change in changes)))
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_the_future_may_change(world, stopped):
    root = world[0]
    sources = f"data.train=[{{path: {root}/a.jsonl, weight: 3}}, {{path: {root}/b.jsonl, weight: {{5: 1}}}}]"
    assert plan_run(stopped(sources, "data.eval=synthetic", "optimizer.lr=0.1")).origin.step == 5


def test_a_newer_format_is_refused(stopped, tmp_path):
    folder = RunFolder(tmp_path / "run")
    folder.commit_checkpoint(5, folder.checkpoint_record(5) | {"format": 99})
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        train(stopped())
