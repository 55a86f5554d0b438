"""The rendered script, run by bash beside stand-ins for Slurm's commands. tests/cluster has the real ones."""

import dataclasses
import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from meshrun.configs import InputError
from meshrun.launch.job import Job
from meshrun.launch.restarts import RestartPolicy
from meshrun.launch.slurm.launcher import Slurm, SlurmSettings
from meshrun.launch.snapshot import Snapshot

STAND_INS = {
    # One task after the other, so that the order of their reports is known.
    "srun": """while [[ $1 == --* ]]; do echo "$1" >>"$HERE/srun"; shift; done
        trap '' TERM
        for n in 0 1; do SLURM_NTASKS=2 SLURM_PROCID=$n SLURMD_NODENAME=node$n "$@"; done""",
    "scontrol": 'if [[ $1 == requeue ]]; then touch "$HERE/requeued"; else printf "node0\\nnode1\\n"; fi',
    "squeue": 'echo "${STATE-RUNNING}"',
    "apptainer": 'printf "%s\\n" "${@:1:5}" >"$HERE/apptainer"; exec "${@:6}"',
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


def test_a_job_that_slurm_is_ending_does_not_requeue_itself(tmp_path):
    assert attempt(slurm(tmp_path).render(job("exit 75")), tmp_path, STATE="COMPLETING") == (75, False)


def test_tasks_that_never_report_are_a_failure(tmp_path):
    assert attempt(slurm(tmp_path).render(job("kill -KILL $PPID")), tmp_path) == (1, True)


@pytest.mark.parametrize("container", ["pyxis", "apptainer"])
def test_a_container_sees_the_snapshot_the_run_and_the_mounts(tmp_path, container):
    run = tmp_path / "a run"
    launcher = slurm(tmp_path, gpus=1, image="an image", container=container, mounts=("/data:/in",))
    script = launcher.render(job(run_dir=run))
    assert not run.exists()
    assert attempt(script, tmp_path) == (0, False)
    assert run.is_dir()
    mounts = f"{tmp_path}:{tmp_path},{run}:{run},/data:/in"
    command, expected = {
        "pyxis": ("srun", ["--container-image=an image", f"--container-mounts={mounts}"]),
        "apptainer": ("apptainer", ["exec", "--nv", "--bind", mounts, "an image"]),
    }[container]
    assert (tmp_path / command).read_text().splitlines()[-len(expected) :] == expected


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
    assert slurm(tmp_path).progress({"id": "7"}, 60).state == "unknown"
