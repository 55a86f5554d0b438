"""The rendered manifest, and its container's command run as a kubelet would. tests/cluster has an API server."""

import base64
import dataclasses
import os
import random
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from meshrun.configs import InputError
from meshrun.launch.job import Job
from meshrun.launch.k8s.launcher import Kubernetes
from meshrun.launch.k8s.settings import KubernetesSettings
from meshrun.launch.site import Site
from meshrun.launch.snapshot import Snapshot, take_snapshot
from tests.support import meshrun

RELEASED_HANDLE = {
    "name": "run-first-1a2b3c",
    "kind": "jobset",
    "run_dir": "/mnt/first",
    "time": 1.0,
    "context": "arn:aws:eks:us-east-1:1234:cluster/train",
    "namespace": "default",
}
TEXT = st.lists(
    st.sampled_from([*" '\"\\\n\r%#`$é", "$(id)", "$(MESHRUN_PROCESSES)", "$$(VALUE)", "\n---\n"])
    | st.characters(codec="utf-8", exclude_characters="\0")
).map("".join)


def launcher(**values):
    return Kubernetes(KubernetesSettings(**{"image": "meshrun"} | values))


def job(script="", run_dir="gs://bucket/run", **fields):
    return Job(["train"], Snapshot({"start.sh": script.encode()}), run_dir, **fields)


def rendered(kubernetes, given_job):
    """The objects, and the spec of the Job among them."""
    text = kubernetes.render(dataclasses.replace(given_job, processes=kubernetes.processes))
    objects = list(yaml.safe_load_all(text))
    spec = objects[0]["spec"]
    return objects, spec["replicatedJobs"][0]["template"]["spec"] if "replicatedJobs" in spec else spec


def run_pod(kubernetes, given_job, folder, index=0, job_index=0):
    objects, spec = rendered(kubernetes, given_job)
    stored = {each["metadata"]["name"]: each["binaryData"] for each in objects if each["kind"] == "ConfigMap"}
    for source in spec["template"]["spec"]["volumes"][0]["projected"]["sources"]:
        for name, content in stored[source["configMap"]["name"]].items():
            (folder / name).write_bytes(base64.b64decode(content))
    (container,) = spec["template"]["spec"]["containers"]
    env = {"JOB_COMPLETION_INDEX": str(index)}

    def expand(text):
        return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else env.get(m[1], m[0]), text)

    for each in container["env"]:
        env[each["name"]] = expand(each["value"]) if "value" in each else str(job_index)
    command = [word.replace(" /meshrun/", f" {folder}/") for word in container["command"]]
    words = [expand(word) for word in command + container.get("args", [])]
    env |= {"PATH": os.environ["PATH"], "TMPDIR": str(folder)}
    return subprocess.run(words, env=env, stdout=subprocess.PIPE, check=True).stdout.decode()


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(words=st.lists(TEXT, max_size=3), value=TEXT)
@example(words=["""it's "a b" $HOME""", "$(VALUE) $$"], value="$(JOB_COMPLETION_INDEX)")
def test_any_text_reaches_the_workers_unchanged(tmp_path_factory, words, value):
    given_job = dataclasses.replace(
        job('printf "%s\\0" "$VALUE" "$@"', environment={"VALUE": value}), arguments=words
    )
    output = run_pod(launcher(nodes=2), given_job, tmp_path_factory.mktemp("pod"))
    assert output.split("\0") == [value, *words, ""]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"nodes": 4}, "3/4 meshrun-0.meshrun:8482"),
        ({"nodes": 4, "kind": "jobset", "name": "x"}, "3/4 x-slice-0-0.x:8482"),
        ({"on": "v5e:48", "slices": 3}, "11/12 meshrun-slice-0-0.meshrun:8482"),
        ({"nodes": 4, "gpus": 16, "accelerator": "trainium"}, "3/4 meshrun-0.meshrun:8482 3 32,32,32,32"),
    ],
)
def test_a_pod_knows_its_place(tmp_path, values, expected):
    script = "echo $MESHRUN_PROCESS/$MESHRUN_PROCESSES $MESHRUN_COORDINATOR $NEURON_PJRT_PROCESS{_INDEX,ES_NUM_DEVICES}"
    assert run_pod(launcher(**values), job(script), tmp_path, index=3, job_index=2) == expected + "\n"


@pytest.mark.parametrize(("site", "python"), [(Site(), "python3"), (Site(python="/opt/python"), None)])
def test_the_images_python_is_used_unless_the_site_names_one(site, python, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    setup = take_snapshot("", site).files["setup.sh"]
    snapshot = Snapshot({"setup.sh": setup, "start.sh": b'printf %s "${MESHRUN_PYTHON-None}"'})
    assert run_pod(launcher(nodes=1), dataclasses.replace(job(), snapshot=snapshot), tmp_path) == str(python)


@pytest.mark.parametrize(
    ("on", "kind", "pods", "chips", "label", "topology", "devices"),
    [
        ("v5e:1", "Job", 1, "1", "tpu-v5-lite-podslice", "1x1", 1),
        ("v6e:8", "Job", 1, "8", "tpu-v6e-slice", "2x4", 8),
        ("v5p:8", "Job", 2, "4", "tpu-v5p-slice", "2x2x2", 8),
        ("7x:64", "Job", 16, "4", "tpu7x", "4x4x4", 128),
        ("v5e:512", "JobSet", 64, "4", "tpu-v5-lite-podslice", "16x16", 512),
    ],
)
def test_tpu_topologies(on, kind, pods, chips, label, topology, devices):
    objects, spec = rendered(launcher(on=on), job())
    pod = spec["template"]["spec"]
    assert (objects[0]["kind"], spec["completions"], launcher(on=on).devices) == (kind, pods, devices)
    assert pod["containers"][0]["resources"] == {"limits": {"google.com/tpu": chips}}
    assert list(pod["nodeSelector"].values()) == [label, topology]


@pytest.mark.parametrize("on", ["v5e:8", "v6e:8"])
def test_a_2x4_slice_may_be_two_hosts(on):
    two = launcher(on=on, nodes=2)
    pod = rendered(two, job())[1]["template"]["spec"]
    assert (two.processes, two.devices) == (2, 8)
    assert pod["containers"][0]["resources"] == {"limits": {"google.com/tpu": "4"}}
    assert pod["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == "2x4"


@pytest.mark.parametrize(
    ("values", "held_by"),
    [
        ({"on": "v5e:16"}, ["pods"]),
        ({"on": "v5e:8", "nodes": 2}, ["pods"]),
        ({"on": "v5e:32", "slices": 2}, ["jobset"]),
        ({"on": "v5e:8"}, []),
        ({"nodes": 2, "gpus": 8}, []),
    ],
)
def test_only_a_tpu_slice_of_several_hosts_is_held_to_one_pool(values, held_by):
    objects, spec = rendered(launcher(**values), job())
    places = {"pods": spec["template"], "jobset": objects[0]["metadata"]}
    assert [name for name, place in places.items() if "gke-nodepool" in str(place)] == held_by


@pytest.mark.parametrize(
    ("kind", "command", "on_75"),
    [
        ("job", "train", "Ignore"),
        ("jobset", "train", "FailJob"),
        ("job", "doctor", "Count"),
        ("jobset", "doctor", "Count"),
    ],
)
def test_bad_input_ends_the_job_and_only_a_doctor_counts_75(kind, command, on_75):
    _, spec = rendered(launcher(nodes=4, kind=kind), dataclasses.replace(job(), arguments=[command]))
    rules = [rule for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = {code: rule["action"] for rule in rules for code in rule["onExitCodes"]["values"]}
    assert actions == {2: "FailJob", 75: on_75}


def test_a_run_survives_many_lost_nodes_by_default(tmp_path):
    text = meshrun("launch", "k8s", "--nodes", 8, "--image", "meshrun", "--dry-run", cwd=tmp_path).stdout
    spec = next(yaml.safe_load_all(text))["spec"]
    assert (spec["backoffLimitPerIndex"], spec["maxFailedIndexes"]) == (20, 0)
    assert "backoffLimit" not in spec


def test_pods_get_privileges_only_on_request():
    plain, raised = (
        rendered(launcher(nodes=2, **values), job())[1]["template"]["spec"]
        for values in ({}, {"host_network": True, "privileged": True, "capabilities": ["IPC_LOCK"]})
    )
    assert not {"hostNetwork", "dnsPolicy", "securityContext", "ports"} & {*plain, *plain["containers"][0]}
    assert (raised["hostNetwork"], raised["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    (container,) = raised["containers"]
    assert container["securityContext"] == {"privileged": True, "capabilities": {"add": ["IPC_LOCK"]}}
    assert [port["hostPort"] for port in container["ports"]] == [8482]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"nodes": 2}, (False, None)),
        ({"nodes": 2, "resources": {"vpc.amazonaws.com/efa": 8, "nvidia.com/gpu": 0}}, (False, None)),
        ({"nodes": 2, "resources": {"nvidia.com/mig-3g.40gb": 1}}, (True, None)),
        ({"nodes": 2, "gpus": 16, "accelerator": "trainium"}, (True, None)),
        (
            {"nodes": 2, "gpus": 8, "node_selector": {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}},
            (True, "a100-40gb"),
        ),
        ({"on": "tpu7x:64"}, (True, "7x")),
    ],
)
def test_accelerators(values, expected):
    assert launcher(**values).accelerators[:2] == expected


def test_hosts_see_only_their_volumes():
    kubernetes = launcher(nodes=1, volumes={"/mnt/a/": "pvc:a"})
    paths = ["/mnt/a", "/mnt/a/*.txt", "/mnt/ab", "/mnt", "/mnt/a/../b"]
    assert list(filter(kubernetes.hosts_see, paths)) == paths[:2]


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "--kubeconfig=/their/config"},
        {"kind": "pvc"},
        {"kind": None},
        {"name": "x,other"},
        {"name": ""},
        {"name": ["x"]},
        {"namespace": "../x"},
        {"context": "a\0"},
    ],
    ids=str,
)
def test_a_handle_that_meshrun_did_not_write_never_reaches_kubectl(changes, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    kubernetes, handle = launcher(nodes=1), RELEASED_HANDLE | changes
    for call in (lambda h: kubernetes.progress(h, 60), lambda h: kubernetes.logs(h, 0), kubernetes.stop):
        with pytest.raises(InputError, match=r"launch\.json is damaged"):
            call(handle)


@pytest.mark.parametrize("changes", [{}, {"context": None, "namespace": None}], ids=["outside", "in a pod"])
def test_a_handle_of_the_first_release_does(changes, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "kubectl is not on the PATH" in launcher(nodes=1).progress(RELEASED_HANDLE | changes, 60).detail


@pytest.mark.parametrize("image", ["cuda", "neuron", "rocm", "tpu"])
def test_an_image_has_every_extra_that_a_config_may_need(image):
    root = Path(__file__).parents[2]
    declared = tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    extras = set(re.findall(r"--extra (\S+)", (root / f"docker/{image}.Dockerfile").read_text()))
    assert {"quantise", "s3", "tensorboard", "wandb"} <= extras <= set(declared)


def test_a_secret_is_only_referred_to():
    text = launcher(nodes=1).render(job(secrets={"HF_TOKEN": "hush-hush"}))
    assert "secretKeyRef" in text
    assert "hush-hush" not in text
    assert base64.b64encode(b"hush-hush").decode() not in text


@pytest.mark.parametrize(
    ("values", "run_dir", "expected"),
    [
        ({"gpus": 8}, "gs://bucket/run", []),
        ({"gpus": 8, "volumes": {"/mnt": "pvc:a"}}, "/mnt/run", []),
        ({"gpus": 8, "volumes": {"/mnt": "pvc:a"}}, "/mnt2/run", ["no volume"]),
        ({"gpus": 8, "resources": {"rdma/ib": 8}}, "/run", ["no volume", "IPC_LOCK"]),
        ({"gpus": 8, "resources": {"rdma/ib": 8}, "capabilities": ["IPC_LOCK"]}, "gs://bucket/run", []),
    ],
)
def test_warnings(values, run_dir, expected):
    warnings = " ".join(launcher(nodes=2, **values).check(job(run_dir=run_dir)))
    assert re.findall("no volume|IPC_LOCK", warnings) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"gpus": 8, "nodes": 2}, ["JAX_PLATFORMS"]),
        ({"on": "v5e:32"}, ["JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY"]),
    ],
)
def test_variables_that_hide_the_chips_draw_warnings(values, expected):
    laptop = job(run_dir="gs://bucket/run", environment={"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"})
    assert [warning.split()[0] for warning in launcher(**values).check(laptop)] == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        *(({"name": name}, "--name") for name in ["My_Run", "1st", "a-", "a" * 41, "a\n"]),
        ({"image": "two words"}, "--image"),
        ({"namespace": "a.b"}, "--namespace"),
        ({"queue": "a" * 40 + "." + "b" * 40}, "--queue"),
        ({"volumes": {"mnt": "pvc:a"}}, "absolute path"),
        ({"volumes": {"/meshrun": "pvc:a"}}, "absolute path"),
        ({"volumes": {"/mnt": "pvc:A_b"}}, "A_b"),
        ({"volumes": {"/mnt": "nfs:server"}}, "nfs:SERVER"),
        ({"resources": {"memory": "4GB"}}, "quantity"),
        ({"node_selector": {"a b": "c"}}, "--node-selector"),
        ({"capabilities": ["ipc lock"]}, "--capabilities"),
        ({"on": "v5e:4"}, "takes 1 nodes"),
        ({"nodes": None}, "needs --nodes"),
        ({"on": "v5e:16"}, "takes 4 nodes"),
        ({"on": "v5e:8", "gpus": 1}, "--gpus"),
        ({"nodes": None, "on": "v5e:512", "kind": "job"}, "only in a JobSet"),
    ],
)
def test_what_kubernetes_would_refuse_is_caught(values, message):
    with pytest.raises(InputError, match=message):
        launcher(**{"nodes": 2} | values).check(job())


def test_a_snapshot_in_several_parts_arrives_whole(tmp_path):
    weights = random.Random(0).randbytes(200_000).hex()
    snapshot = Snapshot({"weights": weights.encode(), "start.sh": b'cat "$(dirname "$0")/weights"'})
    assert run_pod(launcher(nodes=1), dataclasses.replace(job(), snapshot=snapshot), tmp_path) == weights


def test_too_large_a_snapshot_is_refused():
    snapshot = Snapshot({"weights": random.Random(0).randbytes(2**20)})
    with pytest.raises(InputError, match="holds 1 MiB"):
        launcher(nodes=1).check(dataclasses.replace(job(), snapshot=snapshot))
