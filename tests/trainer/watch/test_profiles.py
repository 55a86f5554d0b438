"""Runs that are bound on purpose by one thing, and the verdicts on them."""

import gzip
import json
import pathlib
import subprocess

import jax
import pytest

from meshrun.cli.main import run
from meshrun.trainer import train
from tests.support import MESHRUN, TINY, events, meshrun, rows, tiny, wait_for

PROFILED = ["run.steps=6", "log.profile=[3, 5]", "log.every=6"]


def profile_of(folder, *keys, devices=1):
    # In a process of its own, with optimised code: the proportions are the point.
    keys = [*TINY, *PROFILED, *keys, f"run.dir={folder}"]
    done = meshrun("train", *keys, "--cpu-devices", devices, env={"XLA_FLAGS": ""})
    (profile,) = events(folder, "profile")
    assert (profile["first"], profile["last"]) == (3, 5)
    assert sum(profile["shares"].values()) == pytest.approx(1, abs=1e-3)
    assert profile["advice"] in done.stderr
    return profile


def test_wide_layers_are_bound_by_compute_and_the_trace_names_their_scopes(tmp_path, capsys):
    wide = (
        "model={layers: 1, d_model: 1024, heads: 4, mlp_dim: 2048}",
        "data.batch_size=64",
        "step.remat=full",
        "recovery.check_every=4",
    )
    profile = profile_of(tmp_path, *wide)
    assert (profile["bound"], profile["operations"][0]["kind"]) == ("compute", "compute")
    assert profile["shares"]["input"] < 0.1  # The check of the chips is no part of a step.
    assert "step.remat=dots" in profile["advice"]
    assert next(iter(profile["scopes"])) == "mlp"
    assert {"attention", "attention/mix", "norm", "embedding", "loss", "optimizer"} < set(profile["scopes"])

    path = pathlib.Path(profile["path"])
    trace = json.loads(gzip.decompress((path / "perfetto_trace.json.gz").read_bytes()))["traceEvents"]
    assert sorted(int(e["args"]["step_num"]) for e in trace if "step_num" in e.get("args", {})) == [3, 4, 5]
    assert b"/mlp/dot_general" in next(path.glob("*.xplane.pb")).read_bytes()

    assert run(["profile", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == profile


def test_a_slow_reader_is_bound_by_input(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parent)
    metrics = train(tiny(*PROFILED, "task.name=slow_task:SlowToRead", f"run.dir={tmp_path}")).metrics
    (profile,) = events(tmp_path, "profile")
    assert profile["bound"] == "input"
    assert "task.name=slow_task:SlowToRead" in profile["advice"]
    assert metrics[-1]["data_wait_seconds"] > metrics[-1]["step_seconds"] / 2


def test_a_large_update_for_two_tokens_is_bound_by_memory(tmp_path):
    keys = "model={layers: 1, d_model: 512, heads: 4, mlp_dim: 4096}", "data.batch_size=1", "data.seq_len=2"
    profile = profile_of(tmp_path, *keys)
    assert (profile["bound"], profile["shares"]["compute"]) == ("memory", 0)
    assert set(list(profile["scopes"])[:2]) == {"mlp", "optimizer"}
    assert "data.batch_size" in profile["advice"]


def test_a_tiny_model_split_eight_ways_is_bound_by_communication(tmp_path):
    profile = profile_of(tmp_path, "mesh={fsdp: 2, tensor: 4}", devices=8)
    assert profile["bound"] == "communication"
    assert "mesh.tensor" in profile["advice"]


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
        assert int(train(tiny(*PROFILED, f"run.dir={tmp_path}")).state.step) == 6
    assert "Training goes on" in capsys.readouterr().err
    assert run(["profile", str(tmp_path)]) == 1


def test_bad_requests_name_the_way_out(tmp_path, capsys):
    assert run(["profile", str(tmp_path)]) == 2
    (tmp_path / "config.yaml").touch()
    assert run(["profile", str(tmp_path)]) == run(["profile", str(tmp_path), "--steps=101"]) == 2
    no_run, no_job, too_many = capsys.readouterr().err.splitlines()
    assert ("holds no run" in no_run, "log.profile" in no_job, "up to 100" in too_many) == (True,) * 3
