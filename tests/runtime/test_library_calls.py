"""A script that calls meshrun gets its process back as it was, and errors in place of an exit."""

import gc
import os
import subprocess
import sys
import threading
import weakref

import jax
import pytest

from meshrun.checkpointing import tiers
from meshrun.cli.main import run
from meshrun.configs import InputError, RunError
from meshrun.journal import lock
from meshrun.runtime import hosts, jax_internals
from meshrun.trainer import train
from meshrun.trainer.data.loader import TrainBatches
from meshrun.trainer.recovery import watchdog
from tests.support import REFERENCES, TINY, events, kept_steps, scalar, wait_for, write_documents

SCRIPT = """
import logging, os, signal, sys
from meshrun.configs import load_config
from meshrun.trainer import layout, sample, train

def process():
    filters = [logging.getLogger(name).filters[:] for name in ("asyncio", "absl")]
    return dict(os.environ), sys.path[:], sys.unraisablehook, filters, [*map(signal.getsignal, range(1, 32))]

import grain, jax, orbax.checkpoint  # They set things of their own.
before, options = process(), dict(jax.config.values)
config = load_config("quickstart", [*sys.argv[1:], "optimizer.name=local:make"])
layout(config, 2), train(config), sample(config.run.dir, max_tokens=1)
assert process() == before
assert {name: jax.config.values[name] for name in options} == options
"""


@pytest.mark.integration
def test_the_process_is_left_as_it_was_found(tmp_path):
    (tmp_path / "local.py").write_text("from optax import sgd as make")
    plain = {
        k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "TPU_A", "TPU_W", "JAX_C", "JAX_H"))
    }
    subprocess.run([sys.executable, "-P", "-c", SCRIPT, *TINY], cwd=tmp_path, env=plain, check=True)


def test_a_hang_is_an_error_and_the_run_can_go_on(tmp_path, monkeypatch):
    read, released, limit = TrainBatches.read, threading.Event(), watchdog.Watchdog.limit

    def stuck(self, batch, rows):
        if batch == 4:
            released.wait()
        return read(self, batch, rows)

    def impatient(self):
        return (
            0.3
            if (self.step, self._goodput.activity) == (5, "data") and not released.is_set()
            else limit(self)
        )

    monkeypatch.setattr(TrainBatches, "read", stuck)
    monkeypatch.setattr(watchdog.Watchdog, "limit", impatient)
    config = scalar(f"run.dir={tmp_path}", "checkpoint.every=2")
    try:
        with pytest.raises(RunError, match=r"no progress.* is reading data, at step 5"):
            train(config)
    finally:
        released.set()
    assert (len(events(tmp_path, "hang")), kept_steps(tmp_path)) == (1, [2, 4])
    assert train(config).state.step == 6


def test_a_save_that_hangs_is_an_error_and_commits_nothing_when_it_wakes(tmp_path, monkeypatch):
    stuck, released, writers = threading.Event(), threading.Event(), []
    finish = tiers.finish_writing

    def stall(path):
        writers.append(threading.current_thread())
        stuck.set()
        released.wait()
        finish(path)

    monkeypatch.setattr(tiers, "finish_writing", stall)
    monkeypatch.setattr(watchdog.Watchdog, "limit", lambda _: 0.3 if stuck.is_set() else 600)
    try:
        with pytest.raises(RunError, match="is saving, at step 6"):
            train(scalar(f"run.dir={tmp_path}"))
    finally:
        released.set()
    writers[0].join()
    assert kept_steps(tmp_path) == []


def test_the_state_is_freed_with_the_result(tmp_path):
    gc.disable()
    try:
        weights = weakref.ref(train(scalar(f"run.dir={tmp_path}")).state.params["parts"])
        assert weights() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("noticed", ["by the renewal", "at the next save"])
def test_a_run_that_is_taken_over_raises_and_leaves_the_folder_alone(noticed, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.01 if noticed == "by the renewal" else 600)
    locks, init = [], lock.RunLock.__init__
    monkeypatch.setattr(lock.RunLock, "__init__", lambda self, *args: locks.append(self) or init(self, *args))
    theirs = tmp_path / "checkpoints/6/theirs"

    def take_over(row):
        if row["step"] == 3:
            (tmp_path / "claims/99").write_text("{}")
            theirs.parent.mkdir(parents=True)
            theirs.touch()
            wait_for(lambda: noticed != "by the renewal" or locks[0]._folder.taken_over)

    with pytest.raises(InputError, match="another job has taken over"):
        train(scalar(f"run.dir={tmp_path}"), take_over)
    assert (theirs.exists(), (tmp_path / "claims/99").exists(), kept_steps(tmp_path)) == (True, True, [])
    assert not events(tmp_path, "fault") + events(tmp_path, "save_failed")


def test_private_api_that_has_moved_is_an_error_and_not_a_lone_leader(monkeypatch):
    assert hosts.is_leader()
    assert len(jax_internals.device_list(jax.devices())) == jax.device_count()
    monkeypatch.delattr(jax._src.distributed, "global_state")
    with pytest.raises(RunError, match=r"needs jax\._src\.distributed\.global_state\.client, which JAX"):
        hosts.is_leader()


def test_eval_sample_and_export_build_no_optimiser(tmp_path, monkeypatch):
    def refuse(*_):
        raise AssertionError("an optimiser was built")

    monkeypatch.setattr("meshrun.trainer.step.make_optimizer", refuse)
    write_documents(tmp_path / "text.jsonl", count=3)
    model = str(REFERENCES.parent.parent / "stored/run-v1/run")
    assert run(["eval", model, f"data.eval={tmp_path}/text.jsonl"]) == 0
    assert run(["sample", model, "--max-tokens", "1"]) == 0
    assert run(["export", model, str(tmp_path / "out")]) == 0
