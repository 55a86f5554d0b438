"""A real API server, in namespaces of its own. It has no kubelet, so the tests set the pods' status."""

import base64
import contextlib
import dataclasses
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from meshrun.configs import InputError
from meshrun.launch.job import Job
from meshrun.launch.k8s.launcher import Kubernetes
from meshrun.launch.k8s.settings import KubernetesSettings
from meshrun.launch.restarts import RestartPolicy
from meshrun.launch.snapshot import Snapshot
from tests.support import meshrun, wait_for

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
    "host_network": True,
    "privileged": True,
    "capabilities": ["IPC_LOCK"],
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
    """Puts on the PATH programs that enter the server's network."""
    programs, state = install(), tmp_path_factory.mktemp("kubernetes")
    script = Path(__file__).with_name("start-kubernetes.sh")
    command = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "bash", script, state, programs]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        assert cluster.stdout.readline() == b"ready\n"
        for name in ("kubectl", "kube-controller-manager", "kube-scheduler"):
            enter = f"nsenter --target={cluster.pid} --net"
            (state / name).write_text(f'#!/bin/sh\nexec {enter} {programs}/{name} "$@"\n')
            (state / name).chmod(0o755)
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


@contextlib.contextmanager
def running(program, *options):
    """A part of the control plane, which would get in the way of the other tests."""
    common = [f"--kubeconfig={os.environ['KUBECONFIG']}", "--leader-elect=false", "--secure-port=0"]
    with subprocess.Popen([program, *common, *options]) as process:
        try:
            yield
        finally:
            process.kill()


def create(*objects):
    kubectl("create", "--filename=-", stdin="\n".join(map(json.dumps, objects)))


def get(kind, name):
    return json.loads(kubectl("get", kind, f"--selector=meshrun/job={name}", "--output=json"))["items"]


def workload_of(kubernetes, job=JOB):
    return next(yaml.safe_load_all(kubernetes.render(job)))


def test_the_server_accepts_each_accelerator_and_the_longest_name():
    clusters = {
        "cpu": {"nodes": 1},
        "nvidia": {"nodes": 2, "gpus": 8, **EVERYTHING},
        "amd": {"nodes": 2, "gpus": 8, "accelerator": "amd"},
        "trainium": {"nodes": 2, "gpus": 16, "accelerator": "trainium"},
        "tpu": {"on": "v5e:16"},
    }
    launchers = [
        launcher(name=f"{name}-{kind}", kind=kind, **settings)
        for name, settings in clusters.items()
        for kind in ("job", "jobset")
    ]
    texts = map(with_its_jobs, [*launchers, launcher(on="v6e:1024", name="a" * 40)])
    kubectl("create", "--dry-run=server", "--validate=strict", "--filename=-", stdin="\n---\n".join(texts))


def test_a_large_snapshot_can_be_applied():
    job = dataclasses.replace(JOB, snapshot=Snapshot({"weights": random.Random(0).randbytes(400_000)}))
    kubectl("apply", "--dry-run=server", "--filename=-", stdin=launcher(nodes=2).render(job))


def with_its_jobs(kubernetes):
    job = dataclasses.replace(JOB, secrets={"HF_TOKEN": "hush"}, processes=kubernetes.processes)
    kubernetes.check(job)
    text = kubernetes.render(job)
    workload = next(yaml.safe_load_all(text))
    for each in workload["spec"].get("replicatedJobs", []):
        name = f"{workload['metadata']['name']}-{each['name']}-{each['replicas'] - 1}"
        child = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, **each["template"]}
        text += f"---\n{json.dumps(child)}"
    return text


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

    fail("cycle", "MaxFailedIndexesExceeded")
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


def end_pod(pod, code, evicted=False):
    """As a kubelet would have, 15 s ago: only a wait longer than the first, of 10 s, is still to come."""
    then = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 15))
    state = {"terminated": {"exitCode": code, "finishedAt": then}}
    container = {"name": "meshrun", "image": "x", "imageID": "", "ready": False, "restartCount": 0}
    status = {"phase": "Failed", "containerStatuses": [container | {"state": state}]}
    if evicted:
        status["conditions"] = [{"type": "DisruptionTarget", "status": "True"}]
    set_status("pod", pod["metadata"]["name"], **status)


def pending(name, count):
    def pods():
        found = [pod for pod in get("pod", name) if pod["status"]["phase"] == "Pending"]
        return found if len(found) == count else None

    return wait_for(pods, 30)


def failure_of(name):
    def condition():
        conditions = get("job", name)[0]["status"].get("conditions", [])
        return next((each for each in conditions if each["type"] == "Failed"), None)

    return wait_for(condition, 30)


def jobsets_action(policy, failure):
    """The first rule that matches the Job's failure, as JobSet's API describes it."""
    for rule in policy["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if failure["reason"] in rule["onJobFailureReasons"] and re.search(
            "|".join(patterns), failure["message"]
        ):
            return rule["action"]
    return "RestartJobSet"


def test_the_job_controller_restarts_a_stop_at_once_and_counts_only_failures():
    endings = {
        "stops": ((75,), "RestartJobSetAndIgnoreMaxRestarts"),
        "evicted": ((137, True), "RestartJobSetAndIgnoreMaxRestarts"),
        "refuses": ((2,), "FailJobSet"),
        "crashes": ((1,), "RestartJobSet"),
    }
    jobsets = {name: workload_of(launcher(nodes=1, kind="jobset", name=name)) for name in endings}
    templates = [
        (each["metadata"], each["spec"]["replicatedJobs"][0]["template"]) for each in jobsets.values()
    ]
    create(*({"apiVersion": "batch/v1", "kind": "Job", "metadata": own, **rest} for own, rest in templates))
    plain = launcher(nodes=4, name="plain")
    handle = plain.submit(dataclasses.replace(JOB, restart=RestartPolicy(max_restarts=0)))

    with running("kube-controller-manager", "--controllers=job"):
        for pod in pending("plain", 4):
            end_pod(pod, 75)
        for name, (ending, _) in endings.items():
            end_pod(*pending(name, 1), *ending)
        restarted = pending("plain", 4)  # Counted together, four pods would have earned a wait of 80 s.
        end_pod(restarted[0], 1)  # The controller deletes the others.
        for name, (_, action) in endings.items():
            assert jobsets_action(jobsets[name]["spec"]["failurePolicy"], failure_of(name)) == action
        failure_of("plain")
    assert plain.progress(handle, 60)[:2] == ("ended", 1)


def test_the_scheduler_gives_each_tpu_job_a_pool_of_its_own():
    def node(pool, n):
        labels = pods[0]["spec"]["nodeSelector"] | {"cloud.google.com/gke-nodepool": pool}
        # The scheduler prefers roomy nodes, so left to itself it would take the first of each pool.
        room = {"google.com/tpu": "4", "pods": "9", "cpu": str(4 - n), "memory": f"{4 - n}Gi"}
        return {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": f"{pool}-{n}", "labels": labels},
            "spec": {"taints": [{"key": "google.com/tpu", "value": "present", "effect": "NoSchedule"}]},
            "status": {"allocatable": room},
        }

    def pools():
        placed = [[pod["spec"].get("nodeName") for pod in get("pod", name)] for name in names]
        return all(map(all, placed)) and sorted("".join(node[0] for node in nodes) for nodes in placed)

    names, pods = ("first", "second"), []
    for n in range(4):
        for name in names:
            template = workload_of(launcher(on="v5e:16", name=name))["spec"]["template"]
            template["metadata"]["name"] = f"tpu-{n}-{name}"
            pods.append({"apiVersion": "v1", "kind": "Pod", **template})
    create(*(node(pool, n) for pool in "ab" for n in range(4)), *pods)
    with running("kube-scheduler"):
        assert wait_for(pools, 30) == ["aaaa", "bbbb"]


def test_an_older_jobset_gets_rules_that_it_knows(capsys):
    def patch(operation, **value):
        rule = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/failurePolicy/properties/rules"
        change = {"op": operation, "path": f"{rule}/items/properties/onJobFailureMessagePatterns", **value}
        kubectl("patch", "crd/jobsets.jobset.x-k8s.io", "--type=json", f"--patch={json.dumps([change])}")
        command = ["kubectl", "create", "--dry-run=server", "--filename=-"]
        text = launcher(nodes=2, kind="jobset", name="probe").render(JOB).encode()
        wait_for(lambda: subprocess.run(command, input=text).returncode == (operation == "remove"))

    patch("remove")
    try:
        launcher(nodes=2, kind="jobset", name="older").submit(JOB)
    finally:
        patch("add", value={"type": "array", "items": {"type": "string"}})
    assert "Upgrade it" in capsys.readouterr().err
    spec = get("jobset", "older")[0]["spec"]
    rules = spec["replicatedJobs"][0]["template"]["spec"]["podFailurePolicy"]["rules"]
    assert [rule["action"] for rule in rules] == ["FailJob", "Ignore", "Ignore"]
    assert [rule["action"] for rule in spec["failurePolicy"]["rules"]] == ["FailJobSet"]
