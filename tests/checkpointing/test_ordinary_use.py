"""Everyday acts lose nothing: neither the user's files, nor checkpoints, nor the truth of the record."""

import contextlib
import json
import os
import pathlib
import random
import shutil
import signal
import subprocess
import sys

import pytest

from meshrun.checkpointing.info import load_info
from meshrun.cli.main import run
from meshrun.configs import InputError, load_config
from meshrun.configs.data import Source
from meshrun.journal.folder import RunFolder
from meshrun.journal.lock import RunLock
from meshrun.journal.writer import Journal
from meshrun.launch.local import Local
from meshrun.launch.record import Launch, load_launch
from meshrun.trainer import train
from meshrun.trainer.plan import plan_run
from meshrun.trainer.record import source_digest
from meshrun.trainer.run import Stopped
from meshrun.trainer.trainer import Trainer
from tests.support import (
    MESHRUN,
    REFERENCES,
    ROOT,
    SCALAR,
    TINY,
    events,
    kept_steps,
    losses,
    rows,
    scalar,
    tiny,
    wait_for,
    write_documents,
)

SLOW_TASK = """
import time, jax
from tests.scalar import Mean

def work():
    with open("begun", "a") as file:
        file.write("1\\n")
    time.sleep(3)

class Slow(Mean):
    def loss(self, model, batch, keys):
        jax.debug.callback(work)
        return super().loss(model, batch, keys)
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "name",
    [
        "config.yaml",
        "versions.json",
        "tokenizer.json",
        "metrics.jsonl",
        "events.jsonl",
        "checkpoints/1000/model.pt",
        "frozen/a",
        "claims/1",
    ],
)
def test_a_folder_with_someone_elses_files_is_refused_untouched(name, tmp_path):
    write(tmp_path / name, '{"epoch": 1}\n')
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"holds {name.split('/')[0]}, which meshrun did not write"):
        train(scalar(f"run.dir={tmp_path}"))
    assert contents(tmp_path) == before


def test_another_tools_config_is_no_run(tmp_path, capsys):
    write(tmp_path / "config.yaml", "run: {steps: 5}")
    assert run(["status", str(tmp_path)]) == run(["config", f"model.init_from={tmp_path}"]) == 2
    assert capsys.readouterr().err.count("holds no run") == 2


def test_a_launchers_note_of_a_restart_before_the_first_start_makes_no_folder_foreign(tmp_path):
    with Journal(RunFolder(tmp_path)) as journal:
        journal.event("restart", attempt=1, process=0, status=-9, delay=0)
    assert plan_run(scalar(f"run.dir={tmp_path}")).origin is None


def test_retention_follows_no_link_into_another_run(tmp_path):
    train(scalar(f"run.dir={tmp_path}/a", "checkpoint={every: 3, keep: 1}"))
    before = contents(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("6"))
    (tmp_path / "b/checkpoints/6").symlink_to(tmp_path / "a/checkpoints/6")
    train(load_config(tmp_path / "b/config.yaml", ["run.steps=7"]))
    assert (contents(tmp_path / "a"), kept_steps(tmp_path / "b")) == (before, [7])


def test_an_edit_of_the_stored_config_is_recorded(tmp_path):
    train(scalar(f"run.dir={tmp_path}"))
    stored = tmp_path / "config.yaml"
    stored.write_text(stored.read_text().replace("clip_norm: 1.0", "clip_norm: 2.0"))
    train(load_config(stored, ["run.steps=7"]))
    assert events(tmp_path, "config_changed")[0]["keys"]["optimizer.clip_norm"] == [1, 2]


def test_a_users_files_in_a_run_survive_retention_and_resumes(tmp_path):
    keys = f"run.dir={tmp_path}", "checkpoint={every: 2, keep: 1}"
    mine = [write(tmp_path / "notes.txt")]
    train(scalar(*keys, "run.steps=2"))
    mine += [
        write(tmp_path / "checkpoints" / name) for name in ("2/notes.txt", "4/x/y", "1000/model.pt", "7")
    ]
    train(scalar(*keys))
    assert ([path.read_text() for path in mine], kept_steps(tmp_path)) == (["mine"] * 5, [6])
    assert [path.name for path in (tmp_path / "checkpoints/2").iterdir()] == ["notes.txt"]


def test_a_checkpoint_stays_as_long_as_it_was_promised(tmp_path):
    train(scalar(f"run.dir={tmp_path}", "checkpoint={every: 1, keep: 3, keep_every: 2}"))
    train(scalar(f"run.dir={tmp_path}", "checkpoint={every: 1, keep: 1}", "run.steps=7"))
    assert kept_steps(tmp_path) == [2, 4, 5, 6, 7]
    train(scalar(f"run.dir={tmp_path}", "checkpoint={every: 1, keep: 1}", "run.steps=9"))
    assert kept_steps(tmp_path) == [2, 4, 6, 9]


def test_output_that_fails_harms_nothing(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with contextlib.suppress(BrokenPipeError), open(writer, "w") as closed:
        monkeypatch.setattr(sys, "stderr", closed)
        train(scalar(f"run.dir={tmp_path}", "checkpoint.every=3"))
    assert (kept_steps(tmp_path), events(tmp_path, "save_failed")) == ([3, 6], [])


@pytest.mark.integration
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_that_also_ends_the_reader_of_the_output_saves_and_exits_75(number, tmp_path):
    keys = *TINY, *SCALAR, "run.steps=1e6", "checkpoint.every=1e6", f"run.dir={tmp_path}"

    def listen():  # The tests themselves may run under nohup, or in the background.
        signal.signal(number, signal.SIG_DFL)

    job = subprocess.Popen([*MESHRUN, "train", *keys], stderr=subprocess.PIPE, cwd=ROOT, preexec_fn=listen)
    try:
        wait_for(lambda: rows(tmp_path / "metrics.jsonl"))
        job.stderr.close()
        job.send_signal(number)
        assert job.wait(120) == 75
    finally:
        job.kill()
    assert kept_steps(tmp_path) == [events(tmp_path, "stop")[0]["step"]]


def test_a_copy_is_trained_and_not_its_original(tmp_path):
    main, copy = tmp_path / "main", tmp_path / "copy"
    train(scalar(f"run.dir={main}", "checkpoint={every: 3, keep: 1}"))
    Launch("local", Local(Local.Settings(processes=1)), {}, 1.0).save(main / "launch.json")
    with RunLock(RunFolder(main)):
        shutil.copytree(main, copy)
        train(load_config(copy / "config.yaml", ["run.steps=9"]))
    assert (kept_steps(main), kept_steps(copy), len(losses(main))) == ([6], [9], 6)
    assert (bool(load_launch(RunFolder(main))), load_launch(RunFolder(copy))) == (True, None)

    moved = main.rename(tmp_path / "moved")
    train(load_config(moved / "config.yaml", ["run.steps=7"]))
    assert (kept_steps(moved), main.exists()) == ([7], False)


def test_the_record_changes_only_with_training_and_says_when(tmp_path, capsys):
    train(scalar(f"run.dir={tmp_path}"))
    recorded = (tmp_path / "config.yaml").read_text()
    train(scalar(f"run.dir={tmp_path}", "optimizer.clip_norm=2"))
    assert ((tmp_path / "config.yaml").read_text(), events(tmp_path, "config_changed")) == (recorded, [])
    assert "without these changes: optimizer.clip_norm from 1.0 to 2.0" in capsys.readouterr().err

    train(scalar(f"run.dir={tmp_path}", "optimizer.clip_norm=2", "run.steps=7"))
    (change,) = events(tmp_path, "config_changed")
    assert (change["step"], change["keys"]) == (6, {"run.steps": [6, 7], "optimizer.clip_norm": [1, 2]})
    assert load_config(tmp_path / "config.yaml").optimizer.clip_norm == 2
    assert "After step 6, changing run.steps from 6 to 7, optimizer.clip_norm" in capsys.readouterr().err


@pytest.mark.integration
def test_a_source_may_move_but_not_change(tmp_path):
    base = shutil.copytree(REFERENCES / "gpt2", tmp_path / "base")

    def from_(source):
        keys = "data={train: synthetic, seq_len: 4}", f"run={{dir: {tmp_path}/run, steps: 1}}"
        return load_config("quickstart", [*keys, f"model.init_from={source}"])

    train(from_(base))
    assert plan_run(from_(base.rename(tmp_path / "moved"))).origin.step == 1
    parent = load_info(RunFolder(tmp_path / "run"), 1)
    branch = parent.config.with_keys("model", init_from=str(tmp_path / "run"))
    assert source_digest(branch, parent) == parent.provenance["model.init_from"]
    with pytest.raises(
        InputError, match=r"it began from .*base, and model\.init_from=.*gradients has other weights"
    ):
        plan_run(from_(REFERENCES / "gpt2/gradients"))


def test_edited_code_is_noticed(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    for steps, text in ((2, ""), (3, ""), (4, "# Edited.")):
        write(tmp_path / "edited_optimizer.py", f"from optax import sgd as make\n{text}")
        train(scalar("run.dir=run", f"run.steps={steps}", "optimizer.name=edited_optimizer:make"))
    assert [(each["step"], each["modules"]) for each in events(pathlib.Path("run"), "code_changed")] == [
        (3, ["edited_optimizer"])
    ]
    assert "The code of edited_optimizer has changed since step 3" in capsys.readouterr().err


def test_a_long_config_that_meshrun_wrote_opens(tmp_path):
    config = tiny(f"run.dir={tmp_path}").with_keys(
        "data", train=tuple(Source(path=f"/data/{n}") for n in range(1200))
    )
    RunFolder(tmp_path).write_config(config.to_yaml())
    assert (tmp_path / "config.yaml").stat().st_size > 64 * 1024
    assert load_config(tmp_path / "config.yaml") == RunFolder(tmp_path).config() == config


@pytest.mark.parametrize(("data", "folder"), [("", "run"), ("**/*.jsonl", "run"), ("", "")])
def test_a_runs_own_files_are_not_its_data(data, folder, tmp_path):
    write_documents(tmp_path / "text.jsonl")
    for steps in (2, 3):
        train(scalar(f"data.train={tmp_path / data}", f"run.dir={tmp_path / folder}", f"run.steps={steps}"))
    assert kept_steps(tmp_path / folder) == [2, 3]


def test_a_branch_past_its_schedule_says_so_and_never_has_a_negative_rate(capsys):
    train(scalar("run.dir=a", "run.steps=10"))
    keys = "run.dir=b", "run.branch_from=a", "run.steps=12", "optimizer.schedule=wsd", "optimizer.min_lr=0"
    assert [row["lr"] for row in train(load_config("a/config.yaml", keys)).metrics] == pytest.approx(
        [0, 0], abs=1e-9
    )
    assert min(row["lr"] for row in rows(pathlib.Path("b/metrics.jsonl"))) >= 0
    assert "To decay up to the last step, set optimizer.decay_steps=12" in capsys.readouterr().err


def test_a_stop_waits_for_two_steps_at_most_however_rare_the_log_lines(tmp_path, monkeypatch):
    """The devices are so slow that a step ends only when the host waits for it. The signal comes during the third."""
    train_loop, queue = Trainer.train, []

    class Pending:
        def __init__(self):
            self.done = False

        def block_until_ready(self):
            for each in queue[: queue.index(self) + 1]:
                each.done = True
            if queue.index(self) == 2:
                os.kill(os.getpid(), signal.SIGTERM)

        def is_ready(self):
            return self.done

        def __float__(self):
            if not self.done:
                self.block_until_ready()
            return 1.0

    def with_slow_devices(trainer):
        def step(*arguments, compiled=trainer.compiled):
            state, metrics = compiled(*arguments)
            queue.append(Pending())
            assert sum(not each.done for each in queue) <= 2
            return state, metrics | {"loss": queue[-1]}

        trainer.compiled = step
        return train_loop(trainer)

    monkeypatch.setattr(Trainer, "train", with_slow_devices)
    with pytest.raises(Stopped):
        train(scalar(f"run.dir={tmp_path}", "run.steps=1000", "log.every=500"))
    assert kept_steps(tmp_path) == [4]


def test_a_line_is_logged_while_the_next_step_runs(tmp_path, monkeypatch):
    train_loop, seen = Trainer.train, []

    def watched(trainer):
        log = trainer.logger.log
        trainer.logger.log = lambda step, *rest: (seen.append((step, trainer.step)), log(step, *rest))
        return train_loop(trainer)

    monkeypatch.setattr(Trainer, "train", watched)
    late = train(scalar(f"run.dir={tmp_path}/late", "checkpoint.every=4"))
    assert seen == [(1, 2), (2, 3), (3, 4), (4, 4), (5, 6), (6, 6)]
    at_once = train(scalar(f"run.dir={tmp_path}/at-once"), callback=lambda row: None)
    assert seen[6:] == [(step, step) for step in range(1, 7)]
    assert [row["loss"] for row in late.metrics] == [row["loss"] for row in at_once.metrics]


@pytest.mark.slow
def test_a_stop_during_steps_of_several_seconds_saves_within_two(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TASK)
    keys = *TINY, *SCALAR, "task.name=slow:Slow", "run.steps=1000", "log.every=500", "run.dir=run"
    job = subprocess.Popen(
        [*MESHRUN, "train", *keys], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    try:
        wait_for(lambda: len(rows(tmp_path / "begun")) == 2)
        job.send_signal(signal.SIGTERM)
        assert job.wait(120) == 75
    finally:
        job.kill()
    assert kept_steps(tmp_path / "run") in ([2], [3])


def live_through(seed, root):
    """One run folder, and everyday acts in a random order."""
    rng, folder, step = random.Random(seed), root / "run", 0
    constant = "optimizer={lr: 0.01, schedule: constant, warmup_steps: 0, decay_steps: 1}", "run.steps=40"
    mine, promised, left_behind = {}, set(), {}

    def train_to(stop, *keys, stored=False):
        """Stops there as a signal would. The same `run.steps` throughout lets all share one compiled step."""
        keep_every = rng.choice([None, 2, 3])
        retention = {"every": rng.randint(1, 3), "keep": rng.randint(1, 2), "keep_every": keep_every}
        keys = *constant, f"checkpoint={json.dumps(retention)}", *keys
        config = load_config(folder / "config.yaml", keys) if stored else scalar(*keys, f"run.dir={folder}")
        with pytest.raises(Stopped):
            train(
                config,
                lambda row: (
                    row["step"] == stop and os.kill(os.getpid(), rng.choice([signal.SIGTERM, signal.SIGINT]))
                ),
            )
        promised.update(n for n in range(step + 1, stop + 1) if keep_every and n % keep_every == 0)
        return stop

    step = train_to(2)
    for turn in range(6):
        act = rng.choice(["train", "change", "close", "copy", "move", "branch", "drop a file"])
        if act in ("copy", "branch"):
            left_behind[folder] = contents(folder)
        if act in ("copy", "move"):
            folder = (shutil.copytree if act == "copy" else shutil.move)(folder, root / f"run{turn}")
        if act == "drop a file":
            mine[rng.choice(["", f"checkpoints/{step}/", f"checkpoints/{step + 1}/"]) + f"mine{turn}"] = str(
                turn
            )
            write(folder / [*mine][-1], str(turn))
        elif act == "branch":
            parent, folder, mine, promised = folder, root / f"run{turn}", {}, set()
            step = train_to(step + 2, f"run.branch_from={parent}")
        elif act == "close":
            with open(os.devnull, "w") as closed:
                pass
            with contextlib.redirect_stderr(closed):
                step = train_to(step + 1)
        else:
            keys = [f"log.usd_per_hour={turn}"] if act == "change" else []
            step = train_to(step + rng.randint(1, 3), *keys, stored=rng.random() < 0.5)
        assert {name: (folder / name).read_text() for name in mine} == mine, act
        assert promised | {step} <= set(kept_steps(folder)), act
        assert {each: contents(each) for each in left_behind} == left_behind, act

    lived = load_info(RunFolder(folder), step).checksums
    folder, stop, step = root / "unbroken", step, 0
    train_to(stop)
    assert lived == load_info(RunFolder(folder), stop).checksums


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 200))]
)
@pytest.mark.integration
def test_any_order_of_everyday_acts_loses_nothing(seed, tmp_path):
    live_through(seed, tmp_path)
