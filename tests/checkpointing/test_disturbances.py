"""What people do to a run's folders while it trains."""

import os
import shutil
import subprocess
import sys

import pytest

from meshrun.checkpointing import writer
from meshrun.checkpointing.tiers import DurableTier
from meshrun.common.paths import as_path
from meshrun.configs import RunError, load_config
from meshrun.configs.hub.weight_files import stored_tensors
from meshrun.journal.lines import last_rows
from meshrun.launch.processes import free_port
from meshrun.trainer import train
from tests.support import (
    REFERENCES,
    ROOT,
    SCALAR,
    TINY,
    assert_trees_equal,
    events,
    kept_steps,
    losses,
    scalar,
    write_documents,
)


def at_step(step, act):
    return lambda row: row["step"] == step and act()


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(writer, "RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr("meshrun.checkpointing.tiers._STRAGGLER_SECONDS", 0.05)


def test_a_cache_that_is_deleted_costs_no_step(tmp_path):
    write_documents(tmp_path / "text.jsonl")
    keys = f"data.train={tmp_path}/text.jsonl", f"data.cache={tmp_path}/cache", "run.steps=12"
    with pytest.raises(RunError, match=r"The same command rebuilds what is missing\. Step \d+ is saved"):
        train(scalar(*keys, f"run.dir={tmp_path}/run"), at_step(2, lambda: shutil.rmtree(tmp_path / "cache")))
    assert kept_steps(tmp_path / "run") == [len(losses(tmp_path / "run"))]
    assert not (tmp_path / "cache").exists()
    assert_trees_equal(
        *(train(scalar(*keys, f"run.dir={tmp_path}/{name}")).state for name in ("run", "whole"))
    )


@pytest.mark.parametrize("during_a_save", [False, True])
def test_a_run_follows_its_folder(during_a_save, tmp_path, monkeypatch, capsys):
    old, new, start = tmp_path / "old", tmp_path / "new", DurableTier.start

    def moving_start(tier, step, state):
        if old.exists() and not new.exists():
            old.rename(new)
        return start(tier, step, state)

    if during_a_save:
        monkeypatch.setattr(DurableTier, "start", moving_start)
    move = None if during_a_save else at_step(2, lambda: old.rename(new))
    result = train(scalar(f"run.dir={old}", "checkpoint.every=3"), move)
    assert (kept_steps(new)[-1], old.exists(), len(result.metrics)) == (6, False, 6)
    assert bool(events(new, "save_failed")) == during_a_save
    assert f"Going on in {new}" in capsys.readouterr().err
    assert train(load_config(new / "config.yaml", ["run.steps=7"])).state.step == 7
    assert not events(new, "damaged_checkpoint")


def test_a_deleted_folder_does_not_come_back_in_part(tmp_path):
    with pytest.raises(RunError, match="the run folder has been deleted, or moved to another disk"):
        train(scalar(f"run.dir={tmp_path}/run"), at_step(2, lambda: shutil.rmtree(tmp_path / "run")))
    assert not (tmp_path / "run").exists()


def test_files_whose_owner_has_no_name_are_read(tmp_path, monkeypatch):
    (tmp_path / "events.jsonl").write_text('{"event": "start"}\n')
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    assert last_rows(as_path(tmp_path / "events.jsonl")) == [{"event": "start"}]
    assert stored_tensors(str(REFERENCES / "gpt2"))


def test_the_retry_of_a_save_that_was_to_stay_stays(tmp_path, monkeypatch):
    commit = DurableTier.commit
    monkeypatch.setattr(DurableTier, "commit", lambda tier, info: 1 / (info.step - 4) and commit(tier, info))
    train(scalar(f"run.dir={tmp_path}", "checkpoint={every: 1, keep: 1, keep_every: 4}", "run.steps=7"))
    assert kept_steps(tmp_path) == [5, 7]


CALLBACK_ON_ONE_HOST = """
import os, signal, sys
from meshrun.configs import load_config
from meshrun.trainer import Stopped, train

def stop(row):
    if row["step"] == 3:
        os.kill(os.getpid(), signal.SIGTERM)

try:
    train(load_config("quickstart", sys.argv[1:]), stop if os.environ["MESHRUN_PROCESS"] == "0" else None)
except Stopped:
    sys.exit(75)
"""


@pytest.mark.slow
def test_hosts_stop_together_when_only_one_has_a_callback(tmp_path):
    job = {
        "MESHRUN_COORDINATOR": f"127.0.0.1:{free_port()}",
        "MESHRUN_PROCESSES": "2",
        "PYTHONPATH": str(ROOT),
    }
    command = [
        sys.executable,
        "-c",
        CALLBACK_ON_ONE_HOST,
        *TINY,
        *SCALAR,
        "run.steps=1e5",
        f"run.dir={tmp_path}",
    ]
    hosts = [subprocess.Popen(command, env=os.environ | job | {"MESHRUN_PROCESS": n}) for n in "01"]
    try:
        assert [host.wait(120) for host in hosts] == [75, 75]
    finally:
        for host in hosts:
            host.kill()
    assert kept_steps(tmp_path) == [len(losses(tmp_path))]
