"""A real API server, in namespaces of its own. Nothing runs under it, so the tests play the controllers' part."""

import base64
import dataclasses
import json
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import yaml

from meshrun.configs import InputError
from meshrun.launch.job import Job
from meshrun.launch.k8s.launcher import Kubernetes
from meshrun.launch.k8s.settings import KubernetesSettings
from meshrun.launch.snapshot import Snapshot
from tests.support import meshrun

pytestmark = pytest.mark.cluster

VERSION = "1.34.3"
JOB = Job(["train"], Snapshot({"start.sh": b""}), "/unused", processes=2)
EVERYTHING = {
    "namespace": "kube-public",
    "queue": "team.a",
    "volumes": {"/a b": "pvc:claim", "/scratch": "host:/mnt/it's", "/data": "nfs:files.internal:/export"},
    "resources": {"cpu": 32, "memory": "400Gi", "vpc.amazonaws.com/efa": 8},
    "node_selector": {"example.com/spot": "true"},
    "tolerations": ["dedicated"],
    "annotations": {"note": "1e3"},
    "service_account": "trainer",
}


def install():
    if not all(map(shutil.which, ["ip", "openssl"])):
        apt = "apt-get -qq -o DPkg::Lock::Timeout=300"
        subprocess.run(f"{apt} update; {apt} install -y iproute2 openssl", shell=True, check=True)
    root = Path(tempfile.gettempdir(), f"meshrun-test-kubernetes-{VERSION}")
    if not all((root / "env/bin" / name).exists() for name in ("etcd", "kube-apiserver", "kubectl")):
        create = [
            "micromamba",
            "create",
            "-qy",
            "-r",
            root / "mamba",
            "-p",
            root / "env",
            "--override-channels",
        ]
        packages = [f"kubernetes-server={VERSION}", f"kubernetes-client={VERSION}", "etcd"]
        subprocess.run([*create, "-c", "conda-forge", *packages], check=True)
    return root / "env/bin"


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    """Puts on the PATH a kubectl that enters the server's network."""
    programs, state = install(), tmp_path_factory.mktemp("kubernetes")
    script = Path(__file__).with_name("start-kubernetes.sh")
    command = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "bash", script, state, programs]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        assert cluster.stdout.readline() == b"ready\n"
        (state / "kubectl").write_text(
            f'#!/bin/sh\nexec nsenter --target={cluster.pid} --net {programs}/kubectl "$@"\n'
        )
        (state / "kubectl").chmod(0o755)
        patch.setenv("PATH", f"{state}:{os.environ['PATH']}")
        patch.setenv("KUBECONFIG", str(state / "kubeconfig"))
        patch.setenv("KUBECACHEDIR", str(state / "cache"))
        yield


def kubectl(*arguments, stdin=""):
    done = subprocess.run(["kubectl", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def launcher(**settings):
    return Kubernetes(KubernetesSettings(image="example.com/meshrun:1", **settings))


def set_status(kind, name, **status):
    kubectl(
        "patch",
        kind,
        name,
        "--subresource=status",
        "--type=merge",
        f"--patch={json.dumps({'status': status})}",
    )


def fail(name, reason):
    conditions = [{"type": each, "status": "True", "reason": reason} for each in ("FailureTarget", "Failed")]
    set_status("job", name, conditions=conditions, startTime="2020-01-01T00:00:00Z")


@pytest.mark.parametrize("kind", ["job", "jobset"])
@pytest.mark.parametrize(
    "settings",
    [
        {"nodes": 1},
        {"nodes": 2, "gpus": 8, **EVERYTHING},
        {"nodes": 2, "gpus": 8, "accelerator": "amd"},
        {"nodes": 2, "gpus": 16, "accelerator": "trainium"},
        {"on": "v5e:16"},
    ],
    ids=["cpu", "nvidia", "amd", "trainium", "tpu"],
)
def test_the_server_accepts(settings, kind):
    assert_accepted(launcher(kind=kind, **settings))


def test_the_server_accepts_many_slices_with_the_longest_name():
    assert_accepted(launcher(on="v6e:1024", name="a" * 40))


def test_a_large_snapshot_can_be_applied():
    job = dataclasses.replace(JOB, snapshot=Snapshot({"weights": random.Random(0).randbytes(400_000)}))
    kubectl("apply", "--dry-run=server", "--filename=-", stdin=launcher(nodes=2).render(job))


def assert_accepted(kubernetes):
    job = dataclasses.replace(JOB, secrets={"HF_TOKEN": "hush"}, processes=kubernetes.processes)
    kubernetes.check(job)
    text = kubernetes.render(job)
    workload = next(yaml.safe_load_all(text))
    for each in workload["spec"].get("replicatedJobs", []):
        name = f"{workload['metadata']['name']}-{each['name']}-{each['replicas'] - 1}"
        child = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, **each["template"]}
        text += f"---\n{json.dumps(child)}"
    kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", stdin=text)


def test_kubectl_reads_the_text_that_was_given():
    words = ["y", "N", "1e3", "0o7", "1_000", "null", "~", "", " a ", "a: b #c", 'it\'s "x"\n\t\\ é😀\u2028%']
    job = dataclasses.replace(
        JOB, arguments=words, environment={"Y": "y"}, secrets={"HF_TOKEN": "hush\n$(x)"}
    )
    launcher(nodes=2, name="text").submit(job)
    stored, secret = json.loads(kubectl("get", "job/text", "secret/text", "--output=json"))["items"]
    assert stored["spec"]["template"]["spec"]["containers"][0]["args"] == words
    assert base64.b64decode(secret["data"]["HF_TOKEN"]) == b"hush\n$(x)"
    assert "hush" not in json.dumps(stored)


def test_launch_status_logs_stop_and_launch_again(tmp_path):
    run = tmp_path / "a run"
    launch = ["launch", "k8s", "--nodes", 2, "--image", "meshrun", "--name", "cycle", f"run.dir={run}"]
    script = meshrun(*launch, "--dry-run", cwd=tmp_path).stdout
    kubectl("apply", "--dry-run=server", "--filename=-", stdin=script)
    meshrun(*launch, cwd=tmp_path, env={"HF_TOKEN": "hush"})
    assert "hush" not in (run / "launch.json").read_text()
    assert meshrun("logs", run).stdout == ""
    assert "already has a queued job" in meshrun(*launch, cwd=tmp_path, status=2).stderr

    fail("cycle", "BackoffLimitExceeded")
    meshrun(*launch, cwd=tmp_path)
    assert "Failed" not in kubectl("get", "job/cycle", "--output=jsonpath={.status}")
    meshrun("stop", run)
    assert not kubectl("get", "job,service,configmap,secret", "--selector=meshrun/job=cycle", "--output=name")


def test_progress_follows_the_job_and_its_pods():
    kubernetes = launcher(nodes=2, name="follow")
    handle = kubernetes.submit(JOB)
    assert kubernetes.progress(handle, 60).state == "queued"
    with pytest.raises(InputError, match="has not ended"):
        kubernetes.submit(JOB)

    kubectl("run", "follow-0", "--image=meshrun", "--labels=meshrun/job=follow")
    unplaced = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no GPUs"}
    set_status("pod", "follow-0", conditions=[unplaced])
    assert kubernetes.progress(handle, 60) == ("queued", None, "follow-0: no GPUs")
    set_status("pod", "follow-0", phase="Running", conditions=[])
    assert kubernetes.progress(handle, 60).state == "running"

    fail("follow", "PodFailurePolicy")
    assert kubernetes.progress(handle, 60).state == "running", "a pod may still be writing"
    set_status("pod", "follow-0", phase="Failed")
    assert kubernetes.progress(handle, 60)[:2] == ("ended", 2)
    kubernetes.stop(handle)
    assert kubernetes.progress(handle, 60)[:2] == ("ended", 75)


def test_a_completed_jobset_has_status_0():
    kubernetes = launcher(on="v5e:32", slices=2, name="slices", queue="team")
    handle = kubernetes.submit(JOB)
    assert kubernetes.progress(handle, 60) == ("queued", None, "waiting to be admitted")
    completed = {"type": "Completed", "status": "True", "reason": "AllJobsCompleted", "message": ""}
    set_status("jobset", "slices", conditions=[completed | {"lastTransitionTime": "2020-01-01T00:00:00Z"}])
    assert kubernetes.progress(handle, 60)[:2] == ("ended", 0)


def test_a_refused_job_leaves_nothing_behind():
    job = dataclasses.replace(JOB, secrets={"HF_TOKEN": "hush"})
    with pytest.raises(InputError, match="refused the job"):
        launcher(nodes=2, name="refused", resources={"nonsense": 1}).submit(job)
    assert not kubectl("get", "service,configmap,secret", "--selector=meshrun/job=refused", "--output=name")
