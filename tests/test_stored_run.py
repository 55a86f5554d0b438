"""A run that an earlier meshrun stored must open for ever. Never regenerate tests/stored/: add to it."""

import shutil

import numpy as np

from meshrun.configs import load_config
from meshrun.journal import RunFolder
from meshrun.launch.status import run_status
from meshrun.trainer import train
from tests.support import ROOT


def test_a_run_of_format_1_resumes_as_it_first_went_on(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    overrides = ["run.steps=5", "data.train=text.txt"]
    _, metrics = train(load_config("run/config.yaml", overrides))
    np.testing.assert_allclose([row["loss"] for row in metrics], np.loadtxt("losses.txt"), rtol=1e-5)


def test_the_launch_record_and_the_ledger_of_format_1_open():
    status = run_status(RunFolder(ROOT / "tests/stored/run-v1/run"))
    assert (status["launcher"], status["step"], status["restarts"]) == ("local", 2, 0)
    assert 0 < status["goodput"] < 1


def test_a_lora_run_of_format_1_resumes_from_its_frozen_weights(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/lora-v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    overrides = ["run.steps=4", "data.train=pairs.jsonl", "mesh={fsdp: 2, context: 4}"]
    _, metrics = train(load_config("run/config.yaml", overrides))
    np.testing.assert_allclose([row["loss"] for row in metrics], np.loadtxt("losses.txt"), rtol=1e-5)


def test_a_finished_run_of_format_1_opens_in_a_notebook(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/run-v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("meshrun.trainer.monitor.logger.in_notebook", lambda: True)
    assert int(train(load_config("run/config.yaml", ["data.train=text.txt"])).state.step) == 2
