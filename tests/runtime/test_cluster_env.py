"""Who joins whom: as a decision from the environment, and between real processes."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from meshrun.configs import InputError, RunError
from meshrun.runtime.cluster_env import find_membership, gpu_share
from meshrun.runtime.hardware import gpu_view
from meshrun.trainer import train
from tests.support import MESHRUN, TINY, losses, meshrun, scalar

ALLOCATION = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_JOB_NODELIST": "n[1-2]"}
OURS = {"MESHRUN_COORDINATOR": "head:99", "MESHRUN_PROCESSES": "3", "MESHRUN_PROCESS": "2"}
MPI = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
MPI_4 = MPI | {"OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.1,10.96.0.1,10.148.0.1:34911"}
GKE = {"TPU_WORKER_HOSTNAMES": "w-0.svc,w-1.svc", "TPU_WORKER_ID": "1"}
SLICES = {"MEGASCALE_NUM_SLICES": "3", "MEGASCALE_SLICE_ID": "2", "MEGASCALE_COORDINATOR_ADDRESS": "s0:8080"}
TPU_VM = {"worker-network-endpoints": "a:1:10.0.0.5,b:2:10.0.0.6", "agent-worker-number": "1"}
TPU_VM_SLICES = TPU_VM | {"tpu-env": "".join(f"{key}: '{value}'\n" for key, value in SLICES.items())}


def srun(tasks=8, task=5, nodes=2, names="n[1-2]", step=0):
    values = {"NUM_TASKS": tasks, "NUM_NODES": nodes, "NODELIST": names, "ID": step}
    step_variables = {f"SLURM_STEP_{name}": str(value) for name, value in values.items()}
    return ALLOCATION | step_variables | {"SLURM_PROCID": str(task)}


def decide(env, metadata=None):
    return find_membership(env, lambda name: (metadata or {}).get(name, ""))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    ("env", "metadata", "expected"),
    [
        (OURS | srun() | MPI_4 | GKE, TPU_VM, ("head:99", 3, 2)),
        (srun(), {}, ("n1:1234", 8, 5)),
        (srun(names="rack[1-2]-gpu[07,09-12],login"), {}, ("rack1-gpu07:1234", 8, 5)),
        (srun(names="big,n[1-2]"), {}, ("big:1234", 8, 5)),
        (srun(nodes=1, names="n1"), {}, ("127.0.0.1:1234", 8, 5)),
        (srun() | {"MESHRUN_COORDINATOR": "n1-ib:99"}, {}, ("n1-ib:99", 8, 5)),
        (MPI_4 | srun(), {}, ("10.96.0.1:1234", 4, 3)),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, {}, ("127.0.0.1:1234", 4, 3)),
        (MPI | {"MESHRUN_COORDINATOR": "head:99"}, {}, ("head:99", 4, 3)),
        (GKE, {}, ("w-0.svc:1234", 2, 1)),
        (GKE | SLICES, {}, ("s0:1234", 6, 5)),
        ({"TPU_WORKER_HOSTNAMES": "localhost"} | SLICES, {}, ("s0:1234", 3, 2)),
        ({}, TPU_VM, ("10.0.0.5:1234", 2, 1)),
        ({}, TPU_VM_SLICES, ("s0:1234", 6, 5)),
        ({}, {}, None),
        (ALLOCATION, {}, None),
        (srun(tasks=1, task=0), {}, None),
        (srun(task=0) | {"SLURM_PTY_PORT": "4000"}, {}, None),
        (srun() | {"MESHRUN_PROCESSES": "1"}, {}, None),
        (srun() | {"OMPI_COMM_WORLD_SIZE": "1"}, {}, None),
        ({"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}, {}, None),
        ({}, {"worker-network-endpoints": "a:1:10.0.0.5", "agent-worker-number": "0"}, None),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, TPU_VM, None),
        ({"JAX_PLATFORMS": "cpu"}, TPU_VM, None),
    ],
)
def test_the_environment_says_whom_to_join(env, metadata, expected):
    assert decide(env | {"JAX_COORDINATOR_PORT": "1234"}, metadata) == expected


def test_a_file_of_addresses_comes_before_the_variables(tmp_path):
    (tmp_path / "addresses").write_text("a:8471,b:8471,c:8471\n")
    assert decide(GKE | {"TPU_PROCESS_ADDRESSES_PATH": f"{tmp_path}/addresses"}) == ("a:8482", 3, 1)


def test_a_job_that_was_launched_for_accelerators_never_takes_the_cpu_in_silence(monkeypatch, capsys):
    monkeypatch.setenv("MESHRUN_ACCELERATORS", "1")
    train(scalar())
    assert "Training on the CPU, though" in capsys.readouterr().err
    monkeypatch.delenv("JAX_PLATFORMS")
    with pytest.raises(RunError, match=r"launched for accelerators, but .* only the CPU"):
        train(scalar())


def test_the_tasks_of_a_step_agree_on_a_port_that_the_next_step_avoids():
    assert decide(srun(task=0)).coordinator == decide(srun(task=7)).coordinator
    assert decide(srun(step=0)).coordinator != decide(srun(step=1)).coordinator


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"MESHRUN_PROCESSES": "2", "MESHRUN_PROCESS": "0"}, "MESHRUN_COORDINATOR is not"),
        (OURS | {"MESHRUN_PROCESSES": "two"}, "MESHRUN_PROCESSES is 'two'"),
        (OURS | {"MESHRUN_PROCESS": "3"}, "Count from 0"),
        (OURS | {"MESHRUN_COORDINATOR": "head"}, "HOST:PORT"),
        (OURS | {"MESHRUN_COORDINATOR": "head:70000"}, "HOST:PORT"),
        (MPI, "-x MESHRUN_COORDINATOR"),
    ],
)
def test_a_broken_environment_is_explained(env, message):
    with pytest.raises(InputError, match=message):
        decide(env)


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [
        ([("abcd", None)], [[0, 1, 2, 3]]),
        ([("abcd", "2"), ("abcd", "3")], [[0], [0]]),
        ([("abcd", None)] * 2, [[0, 1], [2, 3]]),
        ([("abcdefgh", "4,5,6,7")] * 4, [[0], [1], [2], [3]]),
        ([("ab", "0,1"), ("cd", "0,1")], [[0, 1], [0, 1]]),  # Renumbered by control groups.
        ([("abcd", "")] * 2, [[], []]),
    ],
)
def test_tasks_split_only_the_gpus_that_they_see_in_common(tasks, expected):
    views = [
        gpu_view({} if listed is None else {"CUDA_VISIBLE_DEVICES": listed}, list(present))
        for present, listed in tasks
    ]
    for task, view in enumerate(views):
        sharers = [other for other, theirs in enumerate(views) if theirs == view]
        assert gpu_share(view[0], sharers, task) == expected[task]


def test_gpus_that_do_not_split_evenly_are_refused():
    with pytest.raises(InputError, match=r"3 processes .* 4 GPU"):
        gpu_share(4, [0, 1, 2], 0)


def python(script, env):
    command = [
        sys.executable,
        "-P",
        "-c",
        f"import sys; from meshrun.runtime import distributed, hosts\n{script}",
    ]
    return subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, text=True)


KERNEL = "from ipykernel.inprocess import InProcessKernelManager as M; M().start_kernel()"


@pytest.mark.parametrize(
    ("before", "env"),
    [
        ("", ALLOCATION),
        (
            KERNEL,
            srun(2, 0, nodes=1),
        ),
    ],
)
@pytest.mark.integration
def test_a_lone_process_does_not_import_jax(before, env):
    process = python(f"{before}\ndistributed.join(); print('jax' in sys.modules)", env)
    assert process.communicate(timeout=120)[0] == "False\n"


def test_a_program_that_already_computes_stays_alone(monkeypatch):
    import jax

    from meshrun.runtime import distributed

    jax.devices()
    for name, value in srun(2, 0, nodes=1).items():
        monkeypatch.setenv(name, value)
    assert distributed.expected_processes() == 1


@pytest.mark.integration
def test_tasks_of_srun_join_on_loopback_past_a_proxy_and_split_their_gpus():
    script = """
import json, os, jax, psutil
del os.environ["JAX_PLATFORMS"]  # JAX has read it; meshrun would leave the GPUs alone.
distributed.hardware.nvidia_gpus = lambda: list("abcd")
distributed.join()
listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
print(json.dumps([hosts.gather(jax.config.values["jax_cuda_visible_devices"]), listening]))
"""
    port = {"JAX_COORDINATOR_PORT": str(free_port()), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    port |= {"grpc_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "MESHRUN_JOIN_SECONDS": "60"}
    tasks = [python(script, srun(2, task, nodes=1) | port) for task in range(2)]
    (shares, listening), (same_shares, _) = (json.loads(t.communicate(timeout=120)[0]) for t in tasks)
    assert shares == same_shares == ["0,1", "2,3"]
    assert {address.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}


@pytest.mark.integration
def test_a_busy_port_is_named(tmp_path):
    # With the option that lets gRPC share it, as another job's coordinator would have.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as server:
        port = str(server.getsockname()[1])
        env = srun(2, 0, nodes=1) | {"JAX_COORDINATOR_PORT": port, "MESHRUN_JOIN_SECONDS": "1"}
        (line,) = meshrun("train", *TINY, status=1, env=env, cwd=tmp_path).stderr.splitlines()
    assert f"cannot listen on port {port}" in line


@pytest.mark.parametrize(("task", "pod", "status"), [(0, {}, 1), (1, {"JOB_COMPLETION_INDEX": "1"}, 75)])
@pytest.mark.integration
def test_a_peer_that_never_comes_is_explained_and_costs_a_pod_no_restart(task, pod, status, tmp_path):
    port = str(free_port())
    env = srun(2, task, nodes=1) | {"JAX_COORDINATOR_PORT": port, "MESHRUN_JOIN_SECONDS": "1"}
    said = meshrun("train", *TINY, status=status, env=env | pod, cwd=tmp_path).stderr
    assert f"Process {task} waited 1 s for all 2 processes to meet at 127.0.0.1:{port}" in said
    assert "Traceback" not in said


@pytest.mark.cluster
def test_training_under_mpirun_gives_the_losses_of_one_process(tmp_path):
    if not shutil.which("mpirun"):
        subprocess.run(["apt-get", "update"], check=True)
        subprocess.run(["apt-get", "install", "-y", "--no-install-recommends", "openmpi-bin"], check=True)
    mpirun = "mpirun -n 2 --allow-run-as-root --oversubscribe --bind-to none --mca oob_tcp_if_include lo"
    # Open MPI looks for ssh even when it starts nothing elsewhere.
    command = [*mpirun.split(), "--mca", "plm", "isolated", *MESHRUN, "train", *TINY, "run.dir=two"]
    subprocess.run([*command, "mesh={fsdp: 2}"], cwd=tmp_path, check=True, timeout=240)
    meshrun("train", *TINY, "run.dir=one", cwd=tmp_path)
    assert len(losses(tmp_path / "two")) == 6
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
