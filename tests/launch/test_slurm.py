"""The rendered script, run by bash beside stand-ins for Slurm's commands. tests/cluster has the real ones."""

import dataclasses
import os
import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from meshrun.configs import InputError
from meshrun.launch.job import Job
from meshrun.launch.restarts import RestartPolicy
from meshrun.launch.slurm.environment import client_environment
from meshrun.launch.slurm.launcher import Slurm, SlurmSettings
from meshrun.launch.snapshot import Snapshot

STAND_INS = {
    # One node after the other, so that the order of their reports is known. Like a Slurm that follows a
    # topology, it takes other nodes than the first unless told which, and numbers them in an order of its own.
    "srun": """nodes=($(scontrol show hostnames))
        while [[ $1 == --* ]]; do
          case $1 in
            --ntasks=*) tasks=${1#*=} ;;
            --nodelist=*) IFS=, read -ra nodes <<<"${1#*=}" ;;
            --container-image=*) # enroot's hook sees the job's variables, but the image's win inside.
              echo $NVIDIA_VISIBLE_DEVICES $NVIDIA_DRIVER_CAPABILITIES $MELLANOX_VISIBLE_DEVICES >"$HERE/hook"
              export VALUE="the image's" ;;
          esac
          echo "$1" >>"$HERE/srun"; shift
        done
        trap '' TERM
        n=$tasks
        for node in "${nodes[@]: -tasks}"; do
          ((n--))
          SLURM_NTASKS=$tasks SLURM_PROCID=$n SLURMD_NODENAME=$node "$@"
        done""",
    "scontrol": """[[ $1 == requeue ]] && exec touch "$HERE/requeued"
        seq -f node%g 0 $((SLURM_JOB_NUM_NODES - 1))""",
    "squeue": '[[ $SQUEUE_PARTITION ]] || echo "${STATE-RUNNING}"',
    "scancel": "",
    "apptainer": 'printf "%s\\n" "${@:1:5}" >"$HERE/apptainer"; VALUE=image exec "${@:6}"',
}
TEXT = st.lists(
    st.sampled_from([*" '\"\\\n\r%#`;é", "$(id)", "$HOME", "\r\n", "\n#SBATCH -N9"])
    | st.characters(codec="utf-8", exclude_characters="\0")
).map("".join)


@pytest.fixture(scope="module", autouse=True)
def _stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    for name, script in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
        yield


def slurm(folder, **values):
    return Slurm(SlurmSettings(nodes=2, folder=str(folder), **values))


def job(script="", run_dir="/runs/a", **fields):
    return Job(["train"], Snapshot({"start.sh": script.encode()}), str(run_dir), processes=2, **fields)


def handle(folder):
    """As the first release wrote it."""
    return {"id": "7", "logs": f"{folder}/logs/meshrun/7"}


def attempt(script, folder, **environment):
    """Its exit status, and whether it requeued itself."""
    (folder / "requeued").unlink(missing_ok=True)
    environment = {"HERE": str(folder), "SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"} | environment
    status = subprocess.run(["bash", "-c", script], env=os.environ | environment, timeout=60).returncode
    return status, (folder / "requeued").exists()


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(words=st.lists(TEXT, max_size=3), value=TEXT)
@example(words=["""it's "a b" $HOME""", "a\r\nb"], value="$(id) 100%")
def test_any_text_reaches_the_workers_unchanged(tmp_path_factory, words, value):
    folder = tmp_path_factory.mktemp("text") / """it's "a b" $(id) %j"""
    given_job = job('printf "%s\\0" "$VALUE" "$@"', environment={"VALUE": value})
    script = slurm(folder).render(dataclasses.replace(given_job, arguments=words))
    assert "\r" not in script
    assert attempt(script, folder) == (0, False)
    assert (folder / "logs/meshrun/7/1.log").read_bytes().decode().split("\0") == [value, *words, ""]


@pytest.mark.parametrize(
    ("statuses", "attempts"),
    [
        ("0 0", [(0, False)]),
        ("2 1", [(2, False)]),
        ("75 75", [(75, True)] * 3),
        ("0 3", [(3, True), (3, False)]),
        ("75 1", [(1, True), (1, False)]),
        ("1 75", [(1, True), (1, False)]),
    ],
)
def test_the_first_failure_decides_and_only_failures_count(tmp_path, statuses, attempts):
    script = f"statuses=({statuses}); exit ${{statuses[MESHRUN_PROCESS]}}"
    rendered = slurm(tmp_path).render(job(script, restart=RestartPolicy(max_restarts=1)))
    assert [attempt(rendered, tmp_path) for _ in attempts] == attempts


def test_a_new_checkpoint_clears_the_count_of_failures(tmp_path):
    rendered = slurm(tmp_path).render(job('echo "Saved step $STEP."; exit 3', restart=RestartPolicy(1)))
    requeued = [attempt(rendered, tmp_path, STEP=step)[1] for step in ("5", "10", "15", "15")]
    assert requeued == [True, True, True, False]


def test_a_job_that_may_shrink_uses_the_most_nodes_that_suit_it(tmp_path):
    launcher = Slurm(SlurmSettings(nodes=4, folder=str(tmp_path)))
    script = launcher.render(job(restart=RestartPolicy(smaller=(2, 1))))
    assert "#SBATCH --nodes=1-4\n" in script
    assert attempt(script, tmp_path, SLURM_JOB_NUM_NODES="3", MESHRUN_GROW_SECONDS="1") == (0, False)
    assert "--ntasks=2\n" in (tmp_path / "srun").read_text()


@pytest.mark.parametrize("allocated", ["2", "3"])
def test_process_0_is_on_the_coordinators_node_whatever_order_slurm_chooses(tmp_path, allocated):
    script = "echo $MESHRUN_PROCESS $SLURMD_NODENAME ${MESHRUN_COORDINATOR%:*}"
    launcher = Slurm(SlurmSettings(nodes=4, folder=str(tmp_path)))
    rendered = launcher.render(job(script, restart=RestartPolicy(smaller=(2,))))
    attempt(rendered, tmp_path, SLURM_JOB_NUM_NODES=allocated, MESHRUN_GROW_SECONDS="1")
    assert [launcher.logs(handle(tmp_path), n) for n in (0, 1)] == ["0 node0 node0\n", "1 node1 node0\n"]


def test_a_filter_for_squeue_does_not_hide_the_job_from_itself(tmp_path):
    assert attempt(slurm(tmp_path).render(job("exit 75")), tmp_path, SQUEUE_PARTITION="other") == (75, True)


@pytest.mark.parametrize(
    ("directives", "kept", "dropped"),
    [
        ([], "SLURM_CONF SLURM_CONF_SERVER SLURM_CLUSTERS", "SLURM_MEM_PER_CPU SRUN_CPUS_PER_TASK"),
        ([], "SBATCH_ACCOUNT CUDA_VISIBLE_DEVICES", "SBATCH_WAIT SQUEUE_USERS SCANCEL_STATE"),
        ([], "CUDA_HOME", "SLURM_JOB_ID CUDA_VISIBLE_DEVICES"),
        (["--partition=a", "--time=5"], "SBATCH_QOS", "SBATCH_PARTITION SBATCH_TIMELIMIT"),
        (["-p a", "--job-name=x"], "SBATCH_ACCOUNT", "SBATCH_PARTITION SBATCH_JOB_NAME"),
        (["--gres=gpu:8"], "SBATCH_GRES_FLAGS", "SBATCH_GRES SBATCH_GPUS_PER_NODE"),
        (["--mem=0", "--requeue"], "SBATCH_MEM_BIND", "SBATCH_MEM_PER_CPU SBATCH_NO_REQUEUE"),
    ],
)
def test_slurm_inherits_no_variable_that_would_overrule_the_job(monkeypatch, directives, kept, dropped):
    monkeypatch.setattr(os, "environ", dict.fromkeys([*kept.split(), *dropped.split()], "1"))
    assert list(client_environment(directives)) == kept.split()


def test_a_job_that_slurm_is_ending_does_not_requeue_itself(tmp_path):
    assert attempt(slurm(tmp_path).render(job("exit 75")), tmp_path, STATE="COMPLETING") == (75, False)


def test_tasks_that_never_report_are_a_failure(tmp_path):
    assert attempt(slurm(tmp_path).render(job("kill -KILL $PPID")), tmp_path) == (1, True)


@pytest.mark.parametrize("container", ["pyxis", "apptainer"])
def test_a_container_sees_the_snapshot_the_run_and_the_mounts(tmp_path, container):
    run = tmp_path / "a run"
    launcher = slurm(tmp_path, gpus=1, image="an image", container=container, mounts=("/data:/in",))
    script = launcher.render(job('echo "$VALUE"', run, environment={"VALUE": "the job's"}))
    assert not run.exists()
    assert attempt(script, tmp_path) == (0, False)
    assert run.is_dir()
    assert launcher.logs(handle(tmp_path), 1) == "the job's\n"
    mounts = f"{tmp_path}:{tmp_path},{run}:{run},/data:/in"
    command, expected = {
        "pyxis": ("srun", ["--container-image=an image", f"--container-mounts={mounts}"]),
        "apptainer": ("apptainer", ["exec", "--nv", "--bind", mounts, "an image"]),
    }[container]
    assert (tmp_path / command).read_text().splitlines()[-len(expected) :] == expected


@pytest.mark.parametrize(
    ("gpus", "has_tools", "site", "expected"),
    [
        (8, True, {}, "all compute,utility"),
        (8, True, {"NVIDIA_VISIBLE_DEVICES": "0", "MELLANOX_VISIBLE_DEVICES": "1"}, "0 compute,utility 1"),
        (8, False, {}, ""),
        (0, True, {}, ""),
    ],
)
def test_pyxis_is_asked_for_the_driver_where_there_is_one(
    tmp_path, monkeypatch, gpus, has_tools, site, expected
):
    if not has_tools and shutil.which("nvidia-container-cli"):
        pytest.skip("this machine has NVIDIA's container tools")
    for name in ("NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "MELLANOX_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    if has_tools:
        (tmp_path / "nvidia-container-cli").touch(0o755)
    script = slurm(tmp_path, gpus=gpus, image="x").render(job(run_dir=tmp_path, environment=site))
    attempt(script, tmp_path, PATH=f"{os.environ['PATH']}:{tmp_path}")
    assert (tmp_path / "hook").read_text().strip() == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, (False, None)),
        ({"options": ["--gres=scratch:1"]}, (False, None)),
        ({"exclusive": True}, None),
        ({"options": ["--gpus-per-node=8"]}, (True, None)),
        ({"gpus": 8, "gpu_type": "H100"}, (True, "h100")),
        ({"gpus": 8, "gpu_type": "nvidia_a100-sxm4-40gb"}, (True, "a100-40gb")),
        ({"gpus": 8, "gpu_type": "a100_3g.20gb"}, (True, None)),
        ({"gpus": 8, "gpu_type": "nvidia_a100_80gb_pcie_3g.40gb"}, (True, None)),
    ],
)
def test_accelerators(tmp_path, values, expected):
    asked = slurm(tmp_path, **values).accelerators
    assert (asked and asked[:2]) == expected


def test_a_container_sees_only_its_mounts():
    paths = ["/cache/x", "/data/*.txt", "/in/x", "/out/x", "/data2", "/data/../etc"]
    container = slurm("/cache", image="x", mounts=("/data", "/out:/in:ro"))
    assert list(filter(container.hosts_see, paths)) == paths[:3]
    assert all(map(slurm("/cache").hosts_see, paths))


@pytest.mark.parametrize(
    "changes",
    [{"id": "--me"}, {"id": "7,8"}, {"id": None}, {"logs": "/home/me/notes"}, {"logs": "/a/logs/../7"}],
    ids=str,
)
def test_a_handle_that_meshrun_did_not_write_is_refused(tmp_path, changes):
    launcher = slurm(tmp_path)
    for call in (lambda h: launcher.progress(h, 60), lambda h: launcher.logs(h, 0), launcher.stop):
        with pytest.raises(InputError, match=r"launch\.json is damaged"):
            call(handle(tmp_path) | changes)


def test_no_link_among_the_logs_is_followed(tmp_path, monkeypatch):
    private, logs = tmp_path / "private", tmp_path / "logs/meshrun/7"
    private.write_text("0 private")
    logs.mkdir(parents=True)
    for link in (logs / "0.log", logs / "status", logs.with_suffix(".out")):
        link.symlink_to(private)
    launcher = slurm(tmp_path)
    monkeypatch.setenv("STATE", "FAILED None")
    assert launcher.logs(handle(tmp_path), 0) == ""
    assert launcher.progress(handle(tmp_path), 60).status == 1
    monkeypatch.setenv("STATE", "PENDING None")
    launcher.stop(handle(tmp_path))
    assert (private.read_text(), (logs / "status").read_text()[:2]) == ("0 private", "75")

    logs.symlink_to(logs.rename(tmp_path / "elsewhere"))
    with pytest.raises(InputError, match="through a link"):
        launcher.logs(handle(tmp_path), 0)


def test_one_task_gets_all_of_a_nodes_gpus_and_no_secret_is_written(tmp_path):
    launcher = slurm(tmp_path, gpus=4, gpu_type="h100")
    script = launcher.render(job(secrets={"HF_TOKEN": "hush"}))
    assert {"#SBATCH --ntasks-per-node=1", "#SBATCH --gres=gpu:h100:4"} <= set(script.splitlines())
    assert "hush" not in script
    assert launcher.devices == 8
    assert "--cpus" in launcher.check(job())[0]
    assert not slurm(tmp_path, gpus=4, exclusive=True).check(job())


@pytest.mark.parametrize(
    ("gpus", "platforms", "warned"), [(4, "cpu", 1), (4, "cpu,cuda", 1), (4, "cuda,cpu", 0), (0, "cpu", 0)]
)
def test_a_variable_that_hides_the_gpus_draws_a_warning(tmp_path, gpus, platforms, warned):
    launcher = slurm(tmp_path, exclusive=True, **({"gpus": gpus} if gpus else {}))
    warnings = launcher.check(job(environment={"JAX_PLATFORMS": platforms}))
    assert [warning.split()[0] for warning in warnings] == ["JAX_PLATFORMS"] * warned


@pytest.mark.parametrize(
    ("time", "seconds"), [(None, 300), (4, 60), ("2:00", 30), ("0:10:00", 150), ("0-0:8", 120), ("2-0", 300)]
)
def test_the_signal_to_save_leaves_most_of_a_short_limit(tmp_path, time, seconds):
    assert f"#SBATCH --signal=TERM@{seconds}\n" in slurm(tmp_path, time=time).render(job())


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a", {"account": "a\nrm x"}, "on one line"),
        ("a", {"options": ["qos=high"]}, "--name=value"),
        ("a\nb", {}, "on one line"),
        ("a\\b", {}, "backslash"),
        ("a,b", {"image": "x"}, "cannot mount"),
        ("a", {"time": "2h"}, "write minutes"),
        ("a", {"time": "5", "save_seconds": 300}, "leaves none"),
        ("a", {"gpu_type": "h100"}, "needs --gpus"),
    ],
)
def test_what_slurm_cannot_hold_is_refused(tmp_path, name, values, message):
    with pytest.raises(InputError, match=message):
        slurm(tmp_path / name, **values).check(job())
    assert not list(tmp_path.iterdir())


def test_without_slurm_submitting_is_refused_and_progress_is_unknown(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match="login node"):
        slurm(tmp_path).submit(job())
    assert slurm(tmp_path).progress(handle(tmp_path), 60).state == "unknown"
