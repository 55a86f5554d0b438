"""`launch local`, `status`, `logs` and `stop`, as a user runs them."""

import json
import os
import subprocess

import pytest

from meshrun.journal import RunFolder
from meshrun.journal.faults import first_fault, record_fault
from meshrun.launch.k8s.launcher import Kubernetes
from meshrun.launch.record import Launch, load_launch, place_for_record
from tests.support import MESHRUN, TINY, kept_steps, meshrun, wait_for

LOCAL = ["launch", "local", "--processes", "2", "--cpu-devices", "1", *TINY]
SECRET = {"HF_TOKEN": "hf_not_to_be_seen"}


def status(run):
    return json.loads(meshrun("status", run, "--json").stdout)


@pytest.mark.integration
def test_a_job_is_watched_and_stopped_from_another_terminal(tmp_path):
    run = tmp_path / "50% $(of) it's"
    words = [*LOCAL, f"run.dir={run.name}", "run.steps=1000000", "checkpoint.every=5"]
    with subprocess.Popen(
        [*MESHRUN, *words], cwd=tmp_path, stderr=subprocess.DEVNULL, env=os.environ | SECRET
    ) as job:
        try:
            wait_for(lambda: kept_steps(run))
            now = status(run)
            assert (now["state"], now["launcher"], now["steps"]) == ("running", "local", 1_000_000)
            assert min(now["step"], now["loss"], now["tokens_per_s"], now["seconds_left"]) > 0
            assert "already has a running job" in meshrun(*words, cwd=tmp_path, status=2).stderr
            assert "step       5/1000000" in meshrun("logs", run).stdout
            meshrun("stop", run)
            assert job.wait(60) == 75
        finally:
            job.kill()
    assert meshrun("status", run).stdout.startswith(f"stopped  step {kept_steps(run)[-1]}/1000000  loss")
    assert not [path for path in run.rglob("*") if path.is_file() and b"not_to_be_seen" in path.read_bytes()]


@pytest.mark.slow
def test_the_first_error_is_shown_and_not_its_echoes(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        """
import os
if os.environ.get("MESHRUN_PROCESS") == "1":
    from meshrun.trainer.data.loader import TrainBatches
    def read(*_):
        raise OSError("the disk is on fire, says process one")
    TrainBatches.read = read
"""
    )
    done = meshrun(*LOCAL, "run.dir=run", "--max-restarts", 0, cwd=tmp_path, status=1)
    assert "[process 1] OSError: the disk is on fire" in done.stderr
    report = status(tmp_path / "run")
    assert report["state"] == "failed"
    assert "OSError: the disk is on fire, says process one" in report["fault"]["error"]


def test_faults_keep_their_order_and_hold_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHRUN_SECRETS", "HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", "hf_abc")
    folder = RunFolder(tmp_path)
    record_fault(folder, "JaxRuntimeError: Gloo all-reduce failed\n----\nA note from JAX")
    assert first_fault(folder, since=0) is None
    record_fault(folder, "401 for hf_abc")
    first = wait_for(lambda: first_fault(folder, since=0))
    record_fault(folder, "a later error")
    assert first.error == first_fault(folder, since=0).error == "401 for $HF_TOKEN"
    assert first_fault(folder, since=first.time + 3600) is None


def test_a_dry_run_creates_nothing_and_forwards_only_what_it_should(tmp_path):
    variables = SECRET | {"XLA_FLAGS": "--a='b c'", "LIBTPU_INIT_ARGS": "--d", "UNRELATED": "e"}
    script = meshrun(*LOCAL, "--dry-run", cwd=tmp_path, env=variables).stdout
    assert not list(tmp_path.iterdir())
    assert "LIBTPU_INIT_ARGS=--d" in script
    assert f"run.dir={tmp_path}/runs/quickstart" in script
    assert "UNRELATED" not in script
    assert "not_to_be_seen" not in script
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_a_run_folder_that_only_the_hosts_mount_is_not_created_here(tmp_path):
    folder = RunFolder(tmp_path / "volume/run")
    launcher = Kubernetes(Kubernetes.Settings(nodes=2, image="trainer"))
    Launch("k8s", launcher, {"name": "x"}, 1.0).save(place_for_record(folder, launcher))
    assert not (tmp_path / "volume").exists()
    assert load_launch(folder).handle == {"name": "x"}
