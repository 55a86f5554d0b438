"""Real training through the whole command line, on the stand-in's two hosts."""

import json
import subprocess

import numpy as np
import pytest

from tests.launch.tpu_cloud import stand_in_cloud
from tests.support import TINY, kept_steps, losses, meshrun, rows, wait_for

pytestmark = pytest.mark.cluster

STEPS = 60
CONFIG = ["quickstart", *TINY, f"run.steps={STEPS}", "checkpoint.every=2"]
TPU = [
    "launch",
    "tpu",
    "--name=pod",
    "--zone=us-east5-a",
    "--on=v5p:8",
    "--poll-seconds=0.5",
    "--cpu-devices=1",
]


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with stand_in_cloud(tmp_path / "cloud", monkeypatch) as cloud:
        yield cloud


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    run = tmp_path_factory.mktemp("alone")
    meshrun("train", *CONFIG, f"run.dir={run}", "checkpoint.every=1000")
    return losses(run)


def test_a_preempted_run_finishes_from_its_checkpoint_with_the_losses_of_one_process(
    tmp_path, cloud, expected
):
    def status():
        return json.loads(meshrun("status", run, "--json").stdout)["state"]

    run = tmp_path / "it's a $(run)"
    launched = meshrun(*TPU, "--spot", *CONFIG, f"run.dir={run}")
    assert "share no disk" in launched.stderr
    wait_for(lambda: kept_steps(run), 240)
    cloud.gcloud("preempt", "pod")
    assert len(losses(run)) < STEPS

    assert "step" in meshrun("logs", run, "--follow").stdout
    assert (status(), cloud.resources(), len(cloud.calls("create"))) == ("finished", [], 2)
    assert [event["step"] >= 2 for event in rows(run / "events.jsonl") if event["event"] == "restore"] == [
        True
    ]
    np.testing.assert_allclose(losses(run), expected, rtol=1e-4)


def test_the_dry_run_script_trains_and_then_deletes_its_slice(tmp_path, cloud, expected):
    run = tmp_path / "run"
    script = meshrun(*TPU, "--dry-run", *CONFIG, f"run.dir={run}", "checkpoint.every=1000").stdout
    assert not run.exists()
    subprocess.run(["bash"], input=script, text=True, check=True)
    assert cloud.resources() == ["pod"]
    wait_for(lambda: not cloud.resources(), 240)
    np.testing.assert_allclose(losses(run), expected, rtol=1e-4)
