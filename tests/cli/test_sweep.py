"""`meshrun sweep`, here and through launchers, as a user runs it."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from meshrun.cli.main import run
from meshrun.configs import load_config
from meshrun.launch import launcher_class
from meshrun.trainer import train
from tests.support import (
    MESHRUN,
    ROOT,
    SCALAR,
    TINY,
    events,
    kept_steps,
    losses,
    meshrun,
    rows,
    wait_for,
    write_documents,
)

KEYS = [*TINY, *SCALAR, "run.dir=sweep"]
ENVIRONMENT = {"PYTHONPATH": str(ROOT)}
FAULTY = """
import os
from tests.scalar import Mean

class Faulty(Mean):
    def loss(self, model, batch, keys):
        if self.config.run.seed == 1:
            raise ValueError("RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes.")
        if self.config.run.seed == 2:
            os._exit(9)
        return super().loss(model, batch, keys)
"""


def sweep(*words, status=0, env=ENVIRONMENT):
    return meshrun("sweep", *words, status=status, env=env)


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def alone(*overrides):
    """The losses of `train`, in a process of its own, with as many devices as the sweep had."""
    meshrun("train", *overrides, "run.dir=alone", env=ENVIRONMENT)
    return losses(Path("alone"))


def test_a_sweep_ranks_shares_its_programs_and_grows():
    keys = [
        *TINY,
        "run.dir=sweep",
        "data.eval=synthetic",
        "optimizer.groups=[{match: '*embedding*'}]",
        "--json",
    ]
    scale = "--over=optimizer.groups.0.lr_scale=[3]"
    done = sweep(*keys, scale, "--over", "optimizer.lr=[1e30, 1e-1, 1e-3]", env={"JAX_LOG_COMPILES": "1"})
    ranking = strict(done.stdout)
    assert [(each["overrides"]["optimizer.lr"], each["state"]) for each in ranking] == [
        (1e-3, "finished"),
        (1e-1, "finished"),
        (1e30, "diverged"),
    ]
    folders = [Path(each["dir"]) for each in ranking]
    assert [each["loss"] for each in ranking] == [
        *(rows(folder / "metrics.jsonl")[-1]["eval_loss"] for folder in folders[:2]),
        None,
    ]
    for program in ("train_step", "_eval_step", "_initialise", "checksum_state"):
        assert done.stderr.count(f"Compiling jit({program})") == 1
    assert "optimizer.lr, 0.001, is on the edge of the grid" in done.stderr
    assert "Final loss against optimizer.lr" in Path("sweep/report.html").read_text()
    assert losses(folders[0]) == alone(*keys[:-1], "optimizer.groups.0.lr_scale=3", "optimizer.lr=1e-3")

    before = [rows(folder / "events.jsonl") for folder in folders]
    wider = strict(sweep(*keys, "--over", "optimizer.lr=[1e30, 0.1, 0.001, 1e-4]", scale).stdout)
    assert (len(wider), [each for each in wider if each in ranking]) == (4, ranking)
    assert [rows(folder / "events.jsonl") for folder in folders] == before

    changed = sweep(*keys, "optimizer.weight_decay=0", scale, "--over=optimizer.lr=[1e-3]", status=2)
    assert "was trained with optimizer.weight_decay=0.1, not 0.0" in changed.stderr
    assert run(["report", "sweep"]) == 0
    assert all(folder.name in Path("report.html").read_text() for folder in folders)
    assert "holds a sweep" in meshrun("train", *keys[:-1], status=2).stderr


@pytest.mark.parametrize(
    ("file", "over", "message"),
    [
        ("sweep/notes.txt", "data.train=[synthetic, absent.txt]", "With data.train=absent.txt"),
        ("sweep/report.html", "run.seed=[1]", "holds report.html"),
        ("sweep/sweep.json", "run.seed=[1]", "holds sweep.json"),
        ("sweep/config.yaml", "run.seed=[1]", "holds a single run"),
    ],
)
def test_nothing_trains_or_is_overwritten_if_any_run_would_be_refused(file, over, message):
    Path("sweep").mkdir()
    Path(file).write_text("mine")
    assert message in sweep(*TINY, "run.dir=sweep", "--over", over, status=2).stderr
    assert (Path(file).read_text(), [*Path().rglob("metrics.jsonl")]) == ("mine", [])


@pytest.mark.integration
def test_a_signal_stops_the_whole_sweep_which_resumes_bitwise():
    keys, first = [*KEYS, "run.steps=600", "checkpoint.every=5"], Path("sweep/optimizer.lr-0.001")
    over = "--over=optimizer.lr=[1e-3, 1e-2]"
    with subprocess.Popen([*MESHRUN, "sweep", *keys, over], env=os.environ | ENVIRONMENT) as job:
        wait_for(lambda: kept_steps(first))
        job.send_signal(signal.SIGINT)
        assert job.wait(60) == 75
    assert 0 < kept_steps(first)[-1] < 600
    assert not losses(Path("sweep/optimizer.lr-0.01"))
    assert meshrun("status", "sweep").stdout.startswith("stopped  0 of 2 runs done  optimizer.lr-0.001  step")
    sweep(*keys, over, "checkpoint.every=600")
    assert losses(first) == alone(*keys, "optimizer.lr=1e-3", "checkpoint.every=600")


@pytest.mark.slow
def test_the_batches_that_one_run_left_out_are_not_left_out_of_the_next():
    keys = [*KEYS, "optimizer.decay_steps=6"]
    meshrun(
        "train",
        *keys,
        "run.dir=sweep/optimizer.lr-0.1",
        "optimizer.lr=0.1",
        "data.skip_batches=[[1, 2]]",
        "run.steps=3",
        env=ENVIRONMENT,
    )
    sweep(*keys, "--over=optimizer.lr=[0.1, 0.01]")
    assert losses(Path("sweep/optimizer.lr-0.01")) == alone(*keys)


@pytest.mark.slow
def test_runs_that_do_not_fit_or_kill_the_process_hold_up_no_other():
    Path("faulty.py").write_text(FAULTY)
    words = [*KEYS, "task.name=faulty:Faulty", "--over=run.seed=[1, 2, 3]"]
    for _ in range(2):
        sweep(*words, status=9)
    states = {
        each["overrides"]["run.seed"]: each["state"]
        for each in strict(meshrun("status", "sweep", "--json").stdout)["runs"]
    }
    assert states == {1: "out of memory", 2: "running", 3: "finished"}
    assert len(events(Path("sweep/run.seed-1"), "start")) == 1


@pytest.mark.slow
def test_a_ladder_leaves_the_config_of_a_larger_run():
    keys = [*KEYS, "run.steps=40", "data.eval=synthetic"]
    ranking = strict(sweep(*keys, "--ladder=[1, 2]", "--over=scaling.budget=[1]", "--json").stdout)
    rung = next(Path(each["dir"]) for each in ranking if each["overrides"]["model.layers"] == 1)
    again = load_config("sweep/ladder.yaml", ["model.layers=1"])
    assert again.run.dir.endswith("/sweep-larger")
    assert [row["loss"] for row in train(again).metrics] == pytest.approx(losses(rung), rel=1e-5)


@pytest.mark.integration
def test_a_launched_sweep_restarts_stops_and_is_resumed_here():
    write_documents(Path("a b.jsonl"))
    keys = [
        *KEYS,
        "run.steps=1000000",
        "checkpoint.every=5",
        "--over=data.train=[a b.jsonl]",
        "--over=run.seed=[1, 2]",
    ]
    command = [*MESHRUN, "launch", "local", "--processes=2", "--cpu-devices=1", *keys]
    with subprocess.Popen(command, env=os.environ | ENVIRONMENT, stderr=subprocess.DEVNULL) as job:
        try:
            first = wait_for(
                lambda: next((each for each in Path("sweep").glob("*") if kept_steps(each)), None)
            )
            os.kill(json.loads(max((first / "claims").glob("[0-9]*")).read_text())["pid"], signal.SIGKILL)
            restart = wait_for(lambda: events(first, "restore"))[0]
            wait_for(lambda: kept_steps(first)[-1] > restart["step"])
            now = strict(meshrun("status", "sweep", "--json").stdout)
            assert (now["state"], now["run"], now["restarts"]) == ("running", first.name, 1)
            assert "Run 1 of 2: data.train=a b.jsonl run.seed=1" in meshrun("logs", "sweep").stdout
            meshrun("stop", "sweep")
            assert job.wait(60) == 75
        finally:
            job.kill()
    assert strict(meshrun("status", "sweep", "--json").stdout)["state"] == "stopped"
    ranking = strict(sweep(*keys, f"run.steps={kept_steps(first)[-1]}", "--json").stdout)
    assert str(first.absolute()) in [each["dir"] for each in ranking if each["state"] == "finished"]
    assert len(events(first, "start")) == 2


@pytest.mark.parametrize(
    "launcher",
    [
        "ssh --hosts=ash,birch",
        "slurm --nodes=2",
        "k8s --nodes=2 --image=meshrun:test run.dir=gs://bucket/sweep",
        "tpu --name=demo --zone=us-west4-a --project=my-project --on=v5e:8 run.dir=gs://bucket/sweep",
    ],
)
def test_every_launcher_ships_the_grid_with_each_runs_paths(launcher, monkeypatch, capsys):
    monkeypatch.setattr("fsspec.filesystem", lambda *_, **__: pytest.fail("A dry run opened a bucket."))
    kind, *flags = launcher.split()
    jobs, render = [], launcher_class(kind).render
    monkeypatch.setattr(
        launcher_class(kind), "render", lambda self, job: jobs.append(job) or render(self, job)
    )
    words = [
        "launch",
        kind,
        *TINY,
        "run.dir=sweep",
        *flags,
        "--over",
        "data.train=[a.txt, b.txt]",
        "--dry-run",
    ]
    assert run(words) == 0
    assert "data.train=[a.txt, b.txt]" in capsys.readouterr().out
    assert (jobs[0].arguments[0], jobs[0].run_dir.rpartition("/")[2]) == ("sweep", "sweep")
    assert json.loads(jobs[0].snapshot.files["paths.json"]) == [
        [f"data.train={Path.cwd()}/{x}.txt"] for x in "ab"
    ]
    assert run([*words, "--cpu-devices=2", "--over=data.batch_size=[8, 3]"]) == 2
