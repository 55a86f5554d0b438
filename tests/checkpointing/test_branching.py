"""What may differ from the checkpoint: the batch, the length and RoPE at a branch, and the average at any start."""

from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from meshrun.configs import InputError, load_config
from meshrun.corpus import open_corpus
from meshrun.trainer import train
from meshrun.trainer.data.loader import TrainBatches
from meshrun.trainer.plan import plan_run
from meshrun.trainer.tasks import make_task
from tests.support import (
    TINY,
    assert_trees_close,
    assert_trees_equal,
    events,
    losses,
    scalar,
    tiny,
    write_records,
)

integration, slow = pytest.mark.integration, pytest.mark.slow

KEYS = ["model.layers=1", "model.dropout=0.1", "optimizer.decay_steps=8", "data.eval=synthetic"]
LONGER = ["data.seq_len=32", "data.batch_size=16", "model.rope_theta=5e5", "model.max_positions=64"]
LONGER += ["model.rope_scaling={rope_type: llama3, factor: 2}"]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    run = tmp_path_factory.mktemp("parent")
    state, _ = train(tiny(*KEYS, f"run.dir={run}", "run.steps=3"))
    return SimpleNamespace(run=run, state=state, branch=[*KEYS, f"run.branch_from={run}", *LONGER])


@integration
def test_a_branch_to_longer_rows_keeps_its_optimiser_counts_its_tokens_and_resumes_bitwise(parent):
    keys = parent.branch
    state, metrics = train(tiny(*keys, "run.dir=whole"))
    assert [row["tokens"] for row in metrics] == [3 * 128 + n * 512 for n in (1, 2, 3)]
    assert state.health.seen == 3
    digests = [events(run, "start")[0]["eval_digests"] for run in (Path("whole"), parent.run)]
    assert digests[0] == digests[1]

    first = train(tiny(*keys, "run.dir=run", "run.steps=4"))
    # Adam's second moment decays by 0.95, and a gradient only adds to it. A new one would be far smaller.
    old, new = (each.state.opt_state for each in (parent, first))
    for path, moment in jax.tree.leaves_with_path(old):
        if "nu" in jax.tree_util.keystr(path):
            assert (dict(jax.tree.leaves_with_path(new))[path] >= 0.9499 * moment).all()
    assert_trees_equal(train(tiny(*keys, "run.dir=run")).state, state)
    assert losses(Path("run")) == losses(Path("whole"))
    assert (
        plan_run(load_config("run/config.yaml")).config.data
        == plan_run(tiny(*keys, "run.dir=run")).config.data
    )


@integration
def test_its_length_in_tokens_includes_its_parents(parent):
    keys = [key for key in (*TINY, *parent.branch) if not key.startswith("run.steps")]
    plan = plan_run(load_config("quickstart", [*keys, f"run.tokens={3 * 128 + 10 * 512}"]))
    assert (plan.config.run.steps, plan.length.notes) == (13, [])


@integration
def test_other_keys_of_the_model_stay_fixed(parent):
    with pytest.raises(InputError, match=r": model\.mlp_dim was 48, now 64\. Undo"):
        plan_run(tiny(*parent.branch, "model.mlp_dim=64"))


@slow
def test_learnt_positions_cannot_grow_but_need_not_all_be_used():
    gpt2 = "model={family: gpt2, layers: 1, d_model: 16, heads: 2}"
    train(tiny(gpt2, "run.dir=parent", "run.steps=1"))
    with pytest.raises(InputError, match=r"model\.max_positions=16 .* cannot grow to data\.seq_len=32"):
        plan_run(tiny(gpt2, "run.branch_from=parent", "data.seq_len=32"))
    with pytest.raises(InputError, match=r"model\.max_positions was 16, now 32"):
        plan_run(tiny(gpt2, "run.branch_from=parent", "model.max_positions=32"))
    for steps in (2, 3):
        shorter = tiny(gpt2, "run.branch_from=parent", "data.seq_len=8", f"run.steps={steps}")
        assert train(shorter).state.step == steps


def batches_after(before, *keys):
    config = tiny(*keys, f"data.before_branch={before}")
    return TrainBatches(make_task(config), open_corpus(config))


def tokens_of(batches, steps, rows):
    return [row for step in steps for row in batches.read(step, range(rows))["tokens"].tolist()]


@pytest.fixture
def counting():
    """The ids from 0 to 192, so that each tells its place."""
    np.arange(193, dtype=np.uint16).tofile("ids.bin")
    return "data.train={path: ids.bin, format: uint16}"


def test_shorter_rows_go_on_with_the_very_tokens_that_were_to_come(counting):
    expected = tokens_of(batches_after([], counting, "data.batch_size=2"), range(2, 9), 2)
    halves = batches_after([[0, 2, 2, 16]], counting, "data.seq_len=8", "data.batch_size=7")
    assert np.ravel(tokens_of(halves, range(2, 6), 7)).tolist() == np.ravel(expected).tolist()

    # Back at the first length, it drops what is left of the window that it was in.
    again = batches_after([[0, 2, 2, 16], [2, 3, 7, 8]], counting, "data.batch_size=2")
    assert tokens_of(again, [3], 2) == expected[4:6]


@pytest.mark.parametrize("length", [32, 12])
def test_other_rows_begin_an_epoch_of_their_own(counting, length):
    branch = batches_after([[0, 5, 1, 16]], counting, f"data.seq_len={length}", "data.batch_size=2")
    rows = tokens_of(branch, range(5, 5 + 96 // length), 2)
    assert sorted(rows) == np.arange(192).reshape(-1, length).tolist()


def test_conversations_that_are_packed_anew_begin_an_epoch_of_their_own():
    records = [{"prompt": letter * 6, "completion": "y" * 6} for letter in "abcdefghijkl"]
    keys = f"data.train={write_records(Path('chats.jsonl'), records)}", "task.name=sft", "data.batch_size=2"
    rows = tokens_of(batches_after([[0, 2, 2, 16]], *keys, "data.seq_len=32"), range(2, 5), 2)
    assert [np.count_nonzero(np.equal(rows, ord(letter))) for letter in "abcdefghijkl"] == [6] * 12


def test_records_that_have_a_row_each_go_on_in_their_order():
    pairs = [{"prompt": letter, "chosen": "y", "rejected": "n"} for letter in "abcdefghijkl"]
    keys = f"data.train={write_records(Path('pairs.jsonl'), pairs)}", "task.name=dpo", "data.batch_size=2"
    expected = tokens_of(batches_after([], *keys), range(2, 6), 2)
    longer = tokens_of(batches_after([[0, 2, 2, 16]], *keys, "data.seq_len=32"), range(2, 6), 2)
    assert np.array(longer)[..., :16].tolist() == expected


@pytest.mark.parametrize(
    "layout", [[], pytest.param(["mesh={data: 2, fsdp: 4}", "step.shard_optimizer=true"], marks=slow)]
)
def test_an_average_may_be_turned_on_and_off(layout):
    keys = *layout, "optimizer.decay_steps=8", "run.dir=run"
    before = jax.device_get(train(scalar(*keys, "run.steps=3")).state.params)
    state, _ = train(scalar(*keys, "run.steps=4", "optimizer.ema=0.5"))
    share = 0.5 / (1 - 0.5**4)
    expected = jax.tree.map(lambda old, new: old + share * (new - old), before, state.params)
    assert_trees_close(state.ema, expected, atol=1e-6)

    state, _ = train(scalar(*keys))
    assert_trees_equal(state, train(scalar(*keys, "run.dir=plain")).state)
    assert not events(Path("run"), "damaged_checkpoint")


@slow
def test_a_branch_on_a_pipeline_may_begin_an_average_and_freeze_a_group():
    keys = "mesh={stage: 2, fsdp: 4}", "model.layers=3", "optimizer.decay_steps=8"
    before = jax.device_get(train(tiny(*keys, "run.dir=parent", "run.steps=2")).state.params)
    keys += "run.branch_from=parent", "optimizer.ema=0.9", "optimizer.groups=[{layers: [1], frozen: true}]"
    state, _ = train(tiny(*keys, "run.dir=whole"))
    for weights in (state.params, state.ema):
        for (path, old), new in zip(jax.tree.leaves_with_path(before), jax.tree.leaves(weights), strict=True):
            if old.shape[0] == 3:
                assert [np.array_equal(old[n], new[n]) for n in range(3)] == [False, True, False], path
    train(tiny(*keys, "run.dir=run", "run.steps=4"))
    assert_trees_equal(train(tiny(*keys, "run.dir=run")).state, state)
