"""A batch that changes its size as the run goes."""

import json
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshrun.cli.main import run as cli
from meshrun.configs import InputError, load_config
from meshrun.configs.data import DataConfig
from meshrun.corpus import open_corpus
from meshrun.journal import RunFolder
from meshrun.launch.status import run_status
from meshrun.trainer import train
from meshrun.trainer.data.loader import EvalBatches, TrainBatches
from meshrun.trainer.monitor.gauges import speed_metrics
from meshrun.trainer.plan import plan_run
from meshrun.trainer.tasks import make_task
from meshrun.trainer.trainer import Trainer
from tests.support import (
    MESHRUN,
    TINY,
    assert_trees_equal,
    events,
    kept_steps,
    losses,
    meshrun,
    scalar,
    tiny,
    wait_for,
    write_documents,
)

integration, slow = pytest.mark.integration, pytest.mark.slow

RISING, SIZES = "data.batch_size={0: 4, 2: 8, 4: 12}", [4, 4, 8, 8, 12, 12]
schedules = st.dictionaries(st.integers(1, 12), st.integers(1, 9), max_size=3).map(
    lambda later: {0: 4} | later
)


def rows_of(config, steps):
    batches = TrainBatches(make_task(config), open_corpus(config))
    sizes = map(config.data.batch_size_at, range(1, steps + 1))
    return [row for n, size in enumerate(sizes) for row in batches.read(n, range(size))["tokens"].tolist()]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.batch_size={5: 8}"], "needs a size from step 0"),
        (["data.batch_size={0: 8, 5: 0}"], "data.batch_size.5=0"),
        (["data.batch_size={0: 8, 5: 12}", "mesh={data: 8}"], "data.batch_size=12, from step 5,"),
        (["data.batch_size={0: 6, 5: 8}", "step.microbatches=4"], "data.batch_size=6, from step 0,"),
        (["data.batch_size={0: 8, 5: 12}", "task={name: grpo, rewards: 'a:b'}"], "=12 counts completions"),
    ],
)
def test_every_size_is_checked_with_the_config(keys, message):
    with pytest.raises(InputError, match=message):
        tiny(*keys)


def test_one_size_is_a_number_and_a_schedule_survives_its_file():
    assert tiny("data.batch_size={0: 4, 9: 4}").data.batch_size == 4
    Path("run.yaml").write_text(tiny("data.batch_size={1e3: 16, 0: 8}").to_yaml())
    assert [*load_config("run.yaml").data.batch_schedule.items()] == [(0, 8), (1000, 16)]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(schedules, st.lists(st.tuples(st.integers(1, 20), st.integers(0, 3)), max_size=2), st.integers(1, 12))
def test_the_arithmetic_is_that_of_walking_through_the_steps(schedule, skips, spike):
    data = DataConfig(batch_size=schedule, seq_len=3, skip_batches=tuple((a, a + more) for a, more in skips))
    batch = row = tokens = 0
    for step in range(1, 20):
        size, batch = schedule[max(start for start in schedule if start < step)], batch + 1
        while any(first <= batch <= first + more for first, more in skips):
            batch, row = batch + 1, row + size
        assert (data.batch_size_at(step), data.first_row(step)) == (size, row)
        assert data.steps_for(tokens + 1) == data.steps_for(tokens + 3 * size) == step
        row, tokens = row + size, tokens + 3 * size
        assert data.tokens_until(step) == tokens

    after = data.skipping((data.batches_of(spike, spike + 3),))
    assert all(after.first_row(step) == data.first_row(step) for step in range(1, spike))
    assert after.first_row(spike) >= data.first_row(spike + 3) + data.batch_size_at(spike + 3)


def test_the_rows_are_those_of_a_constant_batch_through_epochs_weights_and_skips():
    write_documents(Path("a.jsonl"), count=8)
    write_documents(Path("b.jsonl"), seed=1)
    mixture = "data.train=[a.jsonl, {{path: b.jsonl, weight: {{0: 0.5, {}: 2}}}}]".format
    # In both, the weights change after 16 rows, and the 12 after the first 24 are left out.
    scheduled = rows_of(tiny(RISING, mixture(3), "data.skip_batches=[[5, 5]]"), 7)
    assert scheduled == rows_of(tiny("data.batch_size=4", mixture(4), "data.skip_batches=[[7, 9]]"), 15)


def test_tokens_and_epochs_count_each_step_at_its_size():
    Path("rows.txt").write_text("x" * 16 * 20)
    assert [tiny(RISING).data.steps_for(16 * rows) for rows in (8, 9, 24, 25)] == [2, 3, 4, 5]
    keys = [key for key in TINY if not key.startswith("run.steps")]
    assert load_config("quickstart", [*keys, RISING, f"run.tokens={16 * 37}"]).run.steps == 6
    plan = plan_run(load_config("quickstart", [*keys, RISING, "data.train=rows.txt", "run.epochs=2"]))
    assert (plan.config.run.steps, plan.length.epochs) == (6, {"rows.txt": 48 / 20})


def test_speed_is_that_of_the_steps_own_size():
    chips, keys = [SimpleNamespace(device_kind="TPU v5 lite")], ["model.vocab_size=256"]
    row = speed_metrics(tiny(*keys, RISING), chips, step=3, seconds=2)
    plain = speed_metrics(tiny(*keys, "data.batch_size=8"), chips, step=3, seconds=2)
    assert row == plain | {"tokens": 16 * 16, "batch_size": 8, "seconds_left": 2 * 32 / 8}


def test_data_show_prints_the_steps_rows(capsys):
    assert cli(["data", "show", *TINY, RISING, "--step", "5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == rows_of(tiny("data.batch_size=36"), 1)[24:]


def test_the_same_tokens_are_evaluated_at_any_batch_size_and_the_digest_says_so():
    write_documents(Path("a.jsonl"))
    shutil.copy("a.jsonl", "moved.jsonl")
    write_documents(Path("b.jsonl"), seed=1)

    def evaluated(*keys):
        corpus = open_corpus(config := tiny("data.eval=a.jsonl", *keys))
        source, rows = EvalBatches(make_task(config), corpus, *corpus.eval), range(config.data.largest_batch)
        batches = [source.read(n, rows) for n in range(len(source))]
        targets = np.concatenate([batch["targets"][batch["weights"] > 0] for batch in batches])
        return targets.tolist(), *corpus.eval_digests(config).values()

    whole, part = evaluated(), evaluated("eval.batches=1")
    assert whole == evaluated(RISING, "data.eval=moved.jsonl") == evaluated("eval.tokens=1M")
    assert part == evaluated("eval.tokens=128", "data.batch_size=3") == evaluated(RISING, "eval.batches=2")
    assert part[0] == whole[0][: len(part[0])]
    others = evaluated("eval.batches=1", "data.batch_size=4"), evaluated("data.eval=b.jsonl")
    assert len({digest for _, digest in (whole, part, *others)}) == 4


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    root = tmp_path_factory.mktemp("rising")
    write_documents(root / "a.jsonl", count=14)
    keys = [RISING, f"data.train={root}/a.jsonl", "data.eval=0.2", "model.dropout=0.1", "model.layers=1"]
    keys += ["checkpoint={every: 1, keep: 9}", "optimizer.decay_steps=6", "mesh={data: 4, tensor: 2}"]
    return root / "run", keys, train(tiny(*keys, f"run.dir={root}/run"))


def cut_back(run, step):
    shutil.copytree(run, "run", ignore=lambda folder, names: {*map(str, range(step + 1, 7))} & {*names})
    Path("run/events.jsonl").unlink()


@integration
def test_the_metrics_follow_the_schedule(unbroken):
    run, _, (_, metrics) = unbroken
    assert [row["batch_size"] for row in metrics] == SIZES
    assert [row["tokens"] for row in metrics] == (16 * np.cumsum(SIZES)).tolist()
    (start,) = events(run, "start")
    assert len(start["eval_digests"]) == 1
    assert start["tokenizer_digest"] == open_corpus(tiny()).tokenizer.fingerprint


@pytest.mark.parametrize("step", [pytest.param(n, marks=integration if n == 2 else slow) for n in (1, 2, 3)])
def test_a_resume_before_at_or_after_a_change_is_bitwise(unbroken, step):
    run, keys, expected = unbroken
    cut_back(run, step)
    assert_trees_equal(train(tiny(*keys, "run.dir=run")).state, expected.state)
    assert [event["step"] for event in events(Path("run"), "restore")] == [step]
    assert losses(Path("run")) == losses(run)


@slow
def test_a_constant_run_may_go_on_with_a_schedule_and_a_branch_with_the_last_size(unbroken):
    _, keys, expected = unbroken
    train(tiny(*keys, "run.dir=run", "data.batch_size=4", "run.steps=2"))
    train(tiny(*keys, "run.dir=run", "data.batch_size={0: 4, 2: 8}", "run.steps=4"))
    assert run_status(RunFolder("run"))["seconds_left"] == 0
    state, metrics = train(tiny(*keys, "run.dir=branch", "run.branch_from=run", "data.batch_size=12"))
    assert_trees_equal(state, expected.state)
    assert metrics[-1]["tokens"] == 16 * sum(SIZES)


@slow
def test_eval_and_sample_open_it(unbroken, capsys):
    run, _, (_, metrics) = unbroken
    assert cli(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(metrics[-1]["eval_loss"], rel=1e-5)
    assert cli(["sample", str(run), "--prompt", "a", "--max-tokens", "2"]) == 0


@slow
@pytest.mark.parametrize(
    "layout", [["mesh={stage: 2, fsdp: 2, tensor: 2}"], ["mesh={data: 2, context: 4}", "step.microbatches=2"]]
)
def test_any_layout_gives_the_same_losses(layout):
    keys = RISING, "model.dropout=0.1"
    train(tiny(*keys, "run.dir=plain", "mesh={fsdp: 4, tensor: 2}", "checkpoint={every: 1, keep: 9}"))
    cut_back(Path("plain"), 1)
    train(tiny(*keys, *layout, "run.dir=run"))
    np.testing.assert_allclose(losses(Path("run")), losses(Path("plain")), rtol=1e-5)


@slow
def test_two_processes_read_the_rows_of_a_constant_batch():
    keys = "optimizer.lr=0", "mesh={fsdp: 2, tensor: 2}"
    meshrun("launch", "local", "--cpu-devices", 2, "--processes", 2, *TINY, *keys, RISING, "run.dir=two")
    train(tiny(keys[0], "mesh={fsdp: 4, tensor: 2}", "data.batch_size=4", "run.steps=12", "run.dir=one"))
    expected = map(np.mean, np.split(np.array(losses(Path("one"))), np.cumsum(SIZES)[:-1] // 4))
    np.testing.assert_allclose(losses(Path("two")), [*expected], rtol=1e-6)


@slow
def test_a_killed_process_resumes_bitwise():
    keys = [*TINY, "data.batch_size={0: 2, 40: 4, 80: 8}", "run.steps=300", "checkpoint.every=7"]
    meshrun("train", *keys, "run.dir=whole")
    for step in (30, 60):
        with subprocess.Popen(
            [*MESHRUN, "train", *keys, "run.dir=run"], stderr=subprocess.DEVNULL
        ) as process:
            wait_for(lambda step=step: max(kept_steps(Path("run")), default=0) > step)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    meshrun("train", *keys, "run.dir=run")
    assert losses(Path("run")) == losses(Path("whole"))


@slow
def test_a_policy_samples_more_prompts_and_resumes_bitwise():
    keys = ["model={layers: 1, d_model: 16, heads: 2}", "task.samples=4", "data.batch_size={0: 8, 2: 16}"]
    keys += ["optimizer={warmup_steps: 0, decay_steps: 4}", "data.eval=0.005", "log.every=1", "run.steps=4"]
    whole = train(load_config("grpo-digits", [*keys, "run.dir=whole"]))
    train(load_config("grpo-digits", [*keys, "run.dir=run", "run.steps=2"]))
    assert_trees_equal(train(load_config("grpo-digits", [*keys, "run.dir=run"])).state, whole.state)
    assert [row["batch_size"] for row in whole.metrics] == [8, 8, 16, 16]


def test_a_rollback_across_a_change_leaves_out_the_bad_rows(monkeypatch):
    read, seen = TrainBatches.read, {}

    def spoilt(self, batch, rows):
        arrays, numbers = read(self, batch, rows), self._data.first_row(batch + 1) + np.array(rows)
        seen[batch] = numbers.tolist()
        bad = (numbers >= 8 * 30) & (numbers < 8 * 30 + 16 * 3)
        return arrays | {"targets": arrays["targets"] + np.int32(1000) * bad[:, None]}

    monkeypatch.setattr(TrainBatches, "read", spoilt)
    keys = "data.batch_size={0: 8, 30: 16}", "run.steps=40", "recovery={patience: 3, spike: 50}"
    state, _ = train(scalar(*keys, "checkpoint.every=5", "run.dir=run"))
    (rollback,) = events(Path("run"), "rollback")
    assert (rollback["at"], rollback["step"]) == (31, 25)
    # Steps 28 to 33 would have seen 3 x 8 + 3 x 16 rows.
    assert [row for batch in range(40) for row in seen[batch]] == [*range(216), *range(288, 472)]
    assert_trees_equal(train(load_config("run/config.yaml", ["run.dir=again"])).state, state)


def test_a_change_of_size_misleads_neither_the_watchdog_nor_the_spike_guard(monkeypatch, capsys):
    compiled, limits = Trainer.compiled, []

    def watched(self, *arguments):
        if self.step > 1:
            wait_for(lambda: self.watchdog._step_seconds is not None)
        limits.append(self.watchdog.limit())
        return compiled(self, *arguments)

    monkeypatch.setattr(Trainer, "compiled", watched)
    state, _ = train(scalar("data.batch_size={0: 16, 2: 8, 4: 16, 6: 32}", "recovery.hang_seconds=600"))
    assert limits == [18_000, 600] * 3
    assert state.health.seen == 4  # It began afresh where the batch shrank, and only there.
    assert "never reaches the batch size that follows step 6" in capsys.readouterr().err
