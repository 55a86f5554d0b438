"""Real traces, and the verdicts on given times. benchmarks/profile_verdicts.py has those on measured ones."""

import gzip
import json
import pathlib
import subprocess
from types import SimpleNamespace

import jax
import pytest

from meshrun.cli.main import run
from meshrun.runtime.annotations import DATA, PAUSE
from meshrun.trainer import train
from meshrun.trainer.monitor.operations import read_operations
from meshrun.trainer.monitor.verdict import judge
from tests.support import MESHRUN, TINY, events, rows, scalar, step_of, tiny, wait_for

PROFILED = ["run.steps=6", "log.profile=[3, 5]", "log.every=6"]


@pytest.mark.integration
def test_a_trace_has_the_steps_their_scopes_the_waits_and_the_pauses(tmp_path, capsys):
    keys = "recovery.check_every=4", f"run.dir={tmp_path}"
    train(tiny(*PROFILED, *keys))
    (profile,) = events(tmp_path, "profile")
    assert (profile["first"], profile["last"]) == (3, 5)
    assert sum(profile["shares"].values()) == pytest.approx(1, abs=1e-3)
    assert profile["advice"] in capsys.readouterr().err
    assert {"mlp", "attention", "attention/mix", "norm", "embedding", "loss", "optimizer"} < set(
        profile["scopes"]
    )

    path = pathlib.Path(profile["path"])
    trace = json.loads(gzip.decompress((path / "perfetto_trace.json.gz").read_bytes()))["traceEvents"]
    assert sorted(int(e["args"]["step_num"]) for e in trace if "step_num" in e.get("args", {})) == [3, 4, 5]
    assert {DATA, PAUSE} <= {event.get("name") for event in trace}
    assert b"/mlp/dot_general" in next(path.glob("*.xplane.pb")).read_bytes()

    assert run(["profile", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == profile


def verdict(costly, *keys, devices=1):
    """On the real operations of a step, of which those that are `costly` take all the time."""
    step = step_of("model.layers=1", *keys, devices=devices)
    operations = read_operations(step.compile().as_text())
    return judge({name: float(costly(each)) for name, each in operations.items()}, operations, step.model)


def test_wide_matmuls_are_bound_by_compute():
    wide = "model.d_model=1024", "model.mlp_dim=2048", "data.batch_size=64", "step.remat=full"
    found = verdict(lambda each: each.label.startswith("matmul") and each.scope == "mlp", *wide)
    assert (found["bound"], found["shares"]["compute"]) == ("compute", 1)
    assert "step.remat=dots" in found["advice"]


def test_the_same_matmuls_for_two_tokens_and_the_update_are_bound_by_memory():
    keys = "model.d_model=512", "model.mlp_dim=4096", "data.batch_size=1", "data.seq_len=2"
    found = verdict(lambda each: each.scope in ("mlp", "optimizer"), *keys)
    assert (found["bound"], found["shares"]["compute"]) == ("memory", 0)
    assert "data.batch_size" in found["advice"]


def test_collectives_are_bound_by_communication():
    found = verdict(lambda each: each.label.startswith("all-"), "mesh={tensor: 2}", devices=2)
    assert found["bound"] == "communication"
    assert "mesh.tensor" in found["advice"]


def test_waiting_for_a_tasks_batches_is_bound_by_input():
    model = SimpleNamespace(config=tiny("task.name=slow_task:SlowToRead"))
    found = judge({DATA: 1.0}, {}, model)
    assert found["bound"] == "input"
    assert "task.name=slow_task:SlowToRead" in found["advice"]


@pytest.mark.integration
def test_a_running_job_answers_each_request(tmp_path, capsys):
    job = subprocess.Popen(
        [*MESHRUN, "train", *TINY, "run.steps=10000000", "log.every=50", f"run.dir={tmp_path}"]
    )
    try:
        wait_for(lambda: rows(tmp_path / "metrics.jsonl"))
        for steps in (3, 7):
            assert run(["profile", str(tmp_path), f"--steps={steps}", "--json"]) == 0
            profile = json.loads(capsys.readouterr().out)
            assert profile["last"] - profile["first"] + 1 == steps
        assert job.poll() is None
    finally:
        job.kill()
        job.wait()
    assert len(events(tmp_path, "profile")) == 2


def test_a_profile_that_fails_does_not_stop_training(tmp_path, capsys):
    with jax.profiler.trace(tmp_path / "theirs"):  # JAX takes one trace at a time.
        assert int(train(scalar(*PROFILED, f"run.dir={tmp_path}")).state.step) == 6
    assert "Training goes on" in capsys.readouterr().err
    assert run(["profile", str(tmp_path)]) == 1


def test_bad_requests_name_the_way_out(tmp_path, capsys):
    assert run(["profile", str(tmp_path)]) == 2
    (tmp_path / "config.yaml").touch()
    assert run(["profile", str(tmp_path)]) == run(["profile", str(tmp_path), "--steps=101"]) == 2
    no_run, no_job, too_many = capsys.readouterr().err.splitlines()
    assert ("holds no run" in no_run, "log.profile" in no_job, "up to 100" in too_many) == (True,) * 3
