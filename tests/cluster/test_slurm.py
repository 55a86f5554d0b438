"""Real Slurm daemons, in namespaces of their own. They have no GPUs, cgroups or accounting."""

import dataclasses
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from meshrun.configs import InputError
from meshrun.launch.job import Job
from meshrun.launch.restarts import RestartPolicy
from meshrun.launch.slurm.launcher import Slurm, SlurmSettings
from meshrun.launch.snapshot import Snapshot
from tests.support import TINY, losses, meshrun, rows, wait_for

pytestmark = pytest.mark.cluster

AWKWARD = """it's "a b" $HOME $(id) %j #1"""
# Worker 1 takes a while to save: it must not be killed when worker 0 has ended.
SAVES = (
    """trap 'sleep $MESHRUN_PROCESS; echo saved; exit 75' TERM; echo trapped; while :; do sleep 0.1; done"""
)


def install():
    if all(map(shutil.which, ["slurmctld", "slurmd", "sbatch", "ip"])):
        return
    apt = "apt-get -qq -o DPkg::Lock::Timeout=300"
    script = f"{apt} update; {apt} install -y --no-install-recommends slurmctld slurmd slurm-client iproute2"
    # The namespace ends whatever daemon the packages start.
    isolated = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script]
    subprocess.run(
        isolated, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive", "SYSTEMD_OFFLINE": "1"}, check=True
    )


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    """Puts on the PATH clients that enter the cluster's namespaces."""
    install()
    state, clients = tmp_path_factory.mktemp("slurm"), tmp_path_factory.mktemp("clients")
    unshare = ["unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
    command = [*unshare, "bash", Path(__file__).with_name("start-slurm.sh"), state]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        assert cluster.stdout.readline() == b"ready\n"
        enter = f"nsenter --target={cluster.pid} --net --mount --uts --wd=."
        for name in ("sbatch", "squeue", "scancel", "scontrol", "sinfo"):
            # Jobs inherit sbatch's PATH, and are inside already.
            (clients / name).write_text(f'#!/bin/sh\nPATH="{os.environ["PATH"]}" exec {enter} {name} "$@"\n')
            (clients / name).chmod(0o755)
        patch.setenv("PATH", f"{clients}:{os.environ['PATH']}")
        patch.setenv("SLURM_CONF", str(state / "slurm.conf"))
        yield


@pytest.fixture
def slurm(tmp_path):
    return Slurm(SlurmSettings(nodes=2, folder=str(tmp_path / AWKWARD)))


def job(script, restarts=0, **fields):
    snapshot = Snapshot({"start.sh": script.encode()})
    return Job([], snapshot, "/unused", processes=2, restart=RestartPolicy(restarts), **fields)


def ending(slurm, handle):
    def ended():
        progress = slurm.progress(handle, 30)
        return progress if progress.state == "ended" else time.sleep(0.3)

    return wait_for(ended, 240)


def started(slurm, script=SAVES):
    handle = slurm.submit(job(script))
    wait_for(lambda: all("trapped" in slurm.logs(handle, process) for process in (0, 1)))
    return handle


def test_two_nodes_give_the_losses_of_one_process_across_a_requeue_and_a_stop(tmp_path):
    run, config = tmp_path / "a run", ["quickstart", *TINY, "run.steps=100000", "optimizer.lr=1e-3"]
    meshrun("launch", "slurm", "--nodes", 2, "--max-restarts", 0, *config, f"run.dir={run}")
    number = json.loads((run / "launch.json").read_text())["handle"]["id"]
    wait_for(lambda: len(losses(run)) >= 5, 240)
    subprocess.run(["scancel", "--signal=TERM", number], check=True)  # As ahead of a time limit.
    saved = wait_for(lambda: [e["step"] for e in rows(run / "events.jsonl") if e["event"] == "stop"])[0]
    wait_for(lambda: len(losses(run)) > saved + 5, 240)
    assert json.loads(meshrun("status", run, "--json").stdout)["state"] == "running"
    assert [e["step"] for e in rows(run / "events.jsonl") if e["event"] == "restore"] == [saved]
    assert "loss" in meshrun("logs", run).stdout

    meshrun("stop", run)
    wait_for(lambda: meshrun("status", run).stdout.startswith("stopped"))
    config += ["optimizer.decay_steps=100000", f"run.steps={len(losses(run)) + 3}"]
    meshrun("launch", "slurm", "--nodes", 2, "--wait", *config, f"run.dir={run}")
    assert meshrun("status", run).stdout.startswith("finished")

    meshrun("train", *config, f"run.dir={tmp_path / 'alone'}")
    np.testing.assert_allclose(losses(run), losses(tmp_path / "alone"), rtol=1e-4)


def test_text_and_secrets_arrive_unchanged(slurm, tmp_path):
    words = [AWKWARD, "two\nlines\r\n", "", "--nodes=9", "back\\slash é"]
    script = (
        'printf "%s|" "$@" "$VALUE" "$(rev <<<"$HF_TOKEN")" $MESHRUN_PROCESS/$MESHRUN_PROCESSES "$(hostname)"'
    )
    given = job(script, environment={"VALUE": AWKWARD}, secrets={"HF_TOKEN": "hush-123"})
    handle = slurm.submit(dataclasses.replace(given, arguments=words))
    assert ending(slurm, handle).status == 0
    output = Path(handle["logs"], "1.log").read_bytes().decode()
    assert output.split("|") == [*words, AWKWARD, "321-hsuh", "1/2", "node2", ""]
    assert Path(f"{handle['logs']}.out").exists()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hush-123" in path.read_bytes()]


def test_a_failure_kills_workers_that_ignore_sigterm_and_is_retried_up_to_the_limit(slurm):
    script = "trap '' TERM; echo trapped; ((MESHRUN_PROCESS)) && sleep 1 && exit 3; sleep 1000"
    handle = slurm.submit(job(script, restarts=1))
    assert ending(slurm, handle)[1:] == (3, "process 1 on node2 exited with status 3")
    assert slurm.logs(handle, 1) == "trapped\n" * 2
    assert slurm.progress(handle | {"id": "999999"}, 30).status == 3, "once Slurm has forgotten the job"


def test_stop_lets_every_worker_save_whatever_the_shell_has_set(tmp_path, monkeypatch):
    """As inside an allocation, for a user with defaults and filters. Slurm reads each of these as an option."""
    allocation = "SLURM_JOB_ID=999 SLURM_MEM_PER_CPU=10 SLURM_CPUS_PER_TASK=99 SRUN_CPUS_PER_TASK=99"
    own = "SLURM_LABELIO=1 SBATCH_PARTITION=absent SBATCH_WAIT=1 SQUEUE_NAMES=other SCANCEL_NAME=other"
    for variable in f"{allocation} {own}".split():
        monkeypatch.setenv(*variable.split("="))
    slurm = Slurm(SlurmSettings(nodes=2, folder=str(tmp_path), partition="main", memory="100M"))
    handle = started(slurm)
    assert slurm.progress(handle, 30).state == "running"
    slurm.stop(handle)
    assert ending(slurm, handle).status == 75
    assert [slurm.logs(handle, process).count("saved") for process in (0, 1)] == [1, 1]


def test_a_cancelled_job_saves_and_stays_cancelled(slurm):
    handle = started(slurm)
    subprocess.run(["scancel", handle["id"]], check=True)
    assert ending(slurm, handle)[1:] == (75, "Slurm says CANCELLED")
    assert "saved" in slurm.logs(handle, 1)


def test_a_queued_job_says_why_and_can_be_stopped(tmp_path):
    slurm = Slurm(SlurmSettings(nodes=2, folder=str(tmp_path), options=("--hold",)))
    handle = slurm.submit(job("exit 0"))
    assert slurm.progress(handle, 30)[::2] == ("queued", f"job {handle['id']}: JobHeldUser")
    slurm.stop(handle)
    assert ending(slurm, handle).status == 75


def test_a_job_shrinks_when_a_node_fails_and_grows_when_it_is_back(slurm, monkeypatch):
    def sizes():
        return [line for line in slurm.logs(handle, 0).split() if line.isdecimal()]

    monkeypatch.setenv("MESHRUN_GROW_SECONDS", "1")
    elastic = dataclasses.replace(
        job(f"echo $MESHRUN_PROCESSES; {SAVES}"), restart=RestartPolicy(smaller=(1,))
    )
    # While an earlier test's job is still ending, Slurm would start this one on a single node.
    wait_for(lambda: subprocess.check_output(["sinfo", "--noheader", "--format=%t"], text=True) == "idle\n")
    handle = slurm.submit(elastic)
    wait_for(lambda: sizes() == ["2"])
    node = ["scontrol", "update", "NodeName=node2"]
    subprocess.run([*node, "State=DOWN", "Reason=test"], check=True)
    try:
        wait_for(lambda: sizes() == ["2", "1"])
    finally:
        subprocess.run([*node, "State=RESUME"], check=True)
    wait_for(lambda: sizes() == ["2", "1", "2"])
    slurm.stop(handle)
    assert ending(slurm, handle).status == 75


def test_jobs_that_share_nodes_get_different_ports(slurm):
    handles = [started(slurm, f"echo $MESHRUN_COORDINATOR; {SAVES}") for _ in range(2)]
    first, second = ({slurm.logs(handle, process).split()[0] for process in (0, 1)} for handle in handles)
    for handle in handles:
        slurm.stop(handle)
    assert len(first) == len(second) == 1
    assert first != second


def test_an_edited_dry_run_submits(tmp_path):
    script = meshrun("launch", "slurm", "--nodes", 2, "--time", "12:00:00", "--dry-run", cwd=tmp_path).stdout
    assert not list(tmp_path.iterdir())
    edited = script.replace("--nodes=2", "--nodes=1").replace("\n  train\n", "\n  config\n")
    subprocess.run(["sbatch", "--wait"], input=edited, text=True, check=True)
    logs = next(line.removeprefix("logs=") for line in script.splitlines() if line.startswith("logs="))
    (log,) = Path(logs).glob("*/*.log")
    assert f"dir: {tmp_path}/runs/quickstart" in log.read_text()


def test_what_slurm_refuses_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="invalid partition"):
        Slurm(SlurmSettings(nodes=2, folder=str(tmp_path), partition="absent")).submit(job("exit 0"))
