"""The TPU launcher against a stand-in gcloud, with real agents and a shell script for a worker."""

import dataclasses
import json
import os
import random
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from meshrun.cli.main import run as command
from meshrun.common.errors import InputError
from meshrun.common.paths import user_cache
from meshrun.launch.agent.board import HOST_LOST, Board, Outcome
from meshrun.launch.job import Job
from meshrun.launch.restarts import RestartPolicy
from meshrun.launch.site import validated
from meshrun.launch.snapshot import Snapshot
from meshrun.launch.tpu.gcloud import Pod
from meshrun.launch.tpu.launcher import Tpu
from meshrun.launch.tpu.script import agent_script
from meshrun.launch.tpu.settings import TpuSettings
from meshrun.launch.tpu.state import load_state
from tests.launch.tpu_cloud import stand_in_cloud
from tests.support import wait_for

pytestmark = pytest.mark.integration

START = b"""\
here=$(dirname "$0")
[[ $1 == --help ]] && exec bash "$here/install.sh"
cp "$here/worker.sh" ~/worker && chmod +x ~/worker
exec "$MESHRUN_PYTHON" -P "$here/agent.py" "$@"
"""
AGENT = b"""\
import argparse, os, sys
from meshrun.cli import agent
sys.executable = os.path.expanduser("~/worker")
parser = argparse.ArgumentParser()
agent.add_to(parser.add_subparsers())
sys.exit(agent.run(parser.parse_args()))
"""
# It notes each start, and then waits for the test to name its exit status.
WORKER = b"""\
#!/bin/bash
shift 3
trap 'touch "$OUT/saved"; exit 75' TERM
printf '%s\\0' "$@" "$TEXT" "$HF_TOKEN" >"$OUT/given-$MESHRUN_PROCESS"
echo "$MEGASCALE_SLICE_ID/$MEGASCALE_NUM_SLICES" >"$OUT/slice-$MESHRUN_HOST"
echo "hello from $MESHRUN_PROCESS"
echo "$MESHRUN_PROCESS/$MESHRUN_PROCESSES ${HOME##*/} $PPID" >>"$OUT/starts"
until [[ -s $OUT/status ]]; do sleep 0.05; done
exit "$(<"$OUT/status")"
"""
SECRET = "hf_'very' $(secret)\n%s"


class Run:
    def __init__(self, folder, install=b"", arguments=("train",), text="", max_restarts=0, **settings):
        settings = {"name": "pod", "zone": "us-east5-a", "on": "v5e:4", "poll_seconds": 0.1, **settings}
        self.out, self.tpu = folder, Tpu(TpuSettings(**settings))
        self.job = Job(
            arguments,
            Snapshot({"start.sh": START, "agent.py": AGENT, "worker.sh": WORKER, "install.sh": install}),
            str(folder / f"run{text[:20].replace('/', '')}"),
            "run-1",
            self.tpu.processes,
            {"OUT": str(folder), "TEXT": text},
            {"HF_TOKEN": SECRET},
            RestartPolicy(max_restarts),
        )

    def submit(self):
        self.handle = self.tpu.submit(self.job)
        return self

    def progress(self):
        return self.tpu.progress(self.handle, 1)

    def starts(self, at_least=0):
        path = self.out / "starts"
        wait_for(lambda: path.exists() and path.read_text().count("\n") >= at_least)
        return [line.split() for line in path.read_text().splitlines()]

    def end(self, status=None):
        if status is not None:
            (self.out / "status").write_text(str(status))
        wait_for(lambda: self.progress().state == "ended")
        return self.progress()

    def kill_supervisor(self):
        psutil.Process(load_state(self.job.run_dir).pid).kill()
        wait_for(lambda: self.progress().state == "unknown")

    def script(self):
        path = self.out / "launch.sh"
        path.write_text(self.tpu.render(self.job))
        return subprocess.run(
            ["bash", path], env=os.environ | self.job.secrets, capture_output=True, text=True
        )


@pytest.fixture(autouse=True)
def cloud(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a user's $(cache)"))
    with stand_in_cloud(tmp_path / "cloud", monkeypatch) as cloud:
        yield cloud


@pytest.mark.parametrize(
    ("on", "slices", "accelerator", "hosts", "devices"),
    [
        ("v5e:8", None, "v5litepod-8", 1, 8),
        ("v5e:16", None, "v5litepod-16", 4, 16),
        ("v6e:512", None, "v6e-256", 128, 512),
        ("v5p:64", None, "v5p-128", 16, 64),
        ("v5p-128", None, "v5p-128", 16, 64),
        ("v4:8", 2, "v4-8", 2, 8),
        ("7x:64", None, "tpu7x-128", 16, 128),
    ],
)
def test_chips_become_googles_names_and_hosts(on, slices, accelerator, hosts, devices):
    tpu = Tpu(TpuSettings(name="pod", zone="us-east5-a", on=on, slices=slices))
    assert (Pod(tpu.settings, "").cluster.accelerator_type, tpu.processes, tpu.devices) == (
        accelerator,
        hosts,
        devices,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "My_Pod"}, "would refuse 'My_Pod'"),
        ({"name": "pod\n"}, "would refuse"),
        ({"zone": "us-east5"}, "such as us-central1-a"),
        ({"project": "My Project"}, "project's ID"),
        ({"on": "v5e:12"}, "no v5e slice has 12 chips"),
        ({"on": "h100:8"}, "needs a TPU"),
        ({"topology": "2x2"}, "v4 and v5p only"),
        ({"on": "v4:192", "topology": "4x4x8"}, "no shape of the 192 chips.*such as 4x4x12"),
        ({"on": "v4:4", "topology": "2,2,1"}, "such as 4x4x12"),
        ({"spot": True, "reserved": True}, "Choose one"),
        ({"create_flag": ["--labels=a=b"]}, "what to delete"),
    ],
)
def test_what_google_would_refuse_is_refused_first(settings, message):
    settings = {"name": "pod", "zone": "us-east5-a", "on": "v5e:4", **settings}
    with pytest.raises(InputError, match=message):
        _ = Tpu(validated(TpuSettings, settings, "launch tpu")).processes


def test_a_local_run_folder_and_variables_that_hide_the_tpus_draw_warnings(tmp_path):
    tpu, snapshot = Run(tmp_path).tpu, Snapshot({})
    assert tpu.check(Job([], snapshot, "gs://bucket/run", environment={"JAX_PLATFORMS": "tpu,cpu"})) == []
    warnings = tpu.check(
        Job([], snapshot, "/run", environment={"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"})
    )
    assert [warning.split()[0] for warning in warnings] == ["run.dir", "JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY"]


def test_a_request_that_is_probably_not_what_was_meant_draws_a_warning(tmp_path):
    def warnings(**settings):
        return Run(tmp_path, **settings).tpu.check(Job([], Snapshot({}), "gs://bucket/run"))

    assert "Use `meshrun launch k8s --on 7x:64`" in warnings(on="7x:64")[0]
    assert "makes 2 x v5p-64. For 2 x v5p-128, write --on v5p:128." in warnings(on="v5p-128", slices=2)[0]
    assert warnings(on="v5p-128") == warnings(on="v5p:64", slices=2) == []


def test_the_hosts_have_the_chips_and_see_only_what_is_mounted(tmp_path, cloud):
    bare = Run(tmp_path, on="v6e-64").tpu
    mounting = Run(tmp_path, create_flag=["--metadata-from-file=startup-script=mount.sh"]).tpu
    assert bare.accelerators[:2] == (True, "v6e")
    paths = ["/mnt/data", os.path.expanduser("~/data"), str(user_cache())]
    assert [path for path in paths if bare.hosts_see(path)] == []
    assert [path for path in paths if mounting.hosts_see(path)] == ["/mnt/data"]
    assert not (cloud.folder / "calls").exists()


V5P = {"acceleratorType": "v5p-8"}


@pytest.mark.parametrize(
    ("specs", "nodes"),
    [
        ([{"nodeId": name, "node": V5P} for name in ("a-10", "a-9")], ("a-9", "a-10")),
        ([{"nodeId": name, "multisliceParams": {"nodeCount": 2}, "node": V5P} for name in "ab"], ("a", "b")),
        ([{"multisliceParams": {"nodeCount": 2}, "node": V5P}], ("pod-0", "pod-1")),
        ([{"multisliceParams": {"nodeCount": 2, "nodeIdPrefix": "a"}, "node": V5P}], ("a-0", "a-1")),
        (
            [
                {"nodeId": name, "node": {"acceleratorConfig": {"type": "V5P", "topology": "2x2x1"}}}
                for name in "ab"
            ],
            ("a", "b"),
        ),
    ],
)
def test_an_existing_resource_tells_its_slices_in_any_of_the_apis_forms(specs, nodes):
    def pod(on, slices):
        return Pod(TpuSettings(name="pod", zone="us-east5-a", on=on, slices=slices), "run-1")

    resource = {"name": "projects/p/locations/us-east5-a/queuedResources/pod", "tpu": {"nodeSpec": specs}}
    pod("v5p:8", 2).check_usable(resource)
    assert pod("v5p:8", 2).as_found(resource).nodes == nodes
    for other in (pod("v5p:4", 1), pod("v5p:8", 1), pod("v4:8", 2)):
        with pytest.raises(InputError, match="exists as 2 x v5p-8"):
            other.check_usable(resource)


def store_launch(folder, settings=(), handle=(), state=()):
    """The files as the first release wrote them."""
    folder.mkdir()
    record = {
        "format": 1,
        "launcher": "tpu",
        "settings": {"name": "pod", "zone": "us-east5-a", "on": "v5e:4", **dict(settings)},
        "handle": {
            "run_dir": str(folder),
            "owner": "run-1",
            "project": "project",
            "node": "",
            **dict(handle),
        },
        "time": 1,
    }
    (folder / "launch.json").write_text(json.dumps(record))
    known = {"supervisor": "1-a", "host": "laptop", "pid": 1, "job": "", "ours": True, "agents": "1-b"}
    (folder / "tpu.json").write_text(json.dumps(known | dict(state)))
    return str(folder)


def test_a_record_of_the_first_release_opens_and_chooses_no_word_of_a_command(tmp_path, cloud):
    cloud.create("pod", "--node-id=theirs", "--accelerator-type=v5litepod-4", "--labels=meshrun=run-1")
    flag = "--ssh-flag=-oProxyCommand=planted"
    settings = {"create_flag": [flag], "network": flag, "runtime_version": flag, "service_account": flag}
    run = store_launch(tmp_path / "run", settings, handle={"node": "planted@elsewhere"})
    assert [command([verb, run]) for verb in ("status", "stop")] == [0, 0]
    assert ([call[4] for call in cloud.calls("ssh")], cloud.resources()) == (["theirs"], [])
    assert "planted" not in (cloud.folder / "calls").read_text()


@pytest.mark.parametrize(
    "changes",
    [
        {"state": {"agents": "$(touch planted)"}},
        {"state": {"agents": "../../elsewhere"}},
        {"state": {"supervisor": "../../elsewhere"}},
        {"state": {"pid": -1}},
        {"handle": {"owner": None}},
        {"handle": {"project": ""}},
        {"handle": {"project": "one\ntwo"}},
    ],
)
def test_a_damaged_record_is_refused_before_any_command_runs(tmp_path, cloud, capsys, changes):
    run = store_launch(tmp_path / "run", **changes)
    for verb in ("status", "logs", "stop"):
        assert command([verb, run]) == 2
        assert "damaged" in capsys.readouterr().err
    assert not (cloud.folder / "calls").exists()


def test_a_node_whose_name_reads_as_a_flag_is_not_reached(tmp_path, cloud, capsys):
    cloud.create("pod", "--node-id=--plain", "--accelerator-type=v5litepod-4")
    assert command(["logs", store_launch(tmp_path / "run")]) == 2
    assert "'--plain' for a node's name" in capsys.readouterr().err
    assert cloud.calls("ssh") == []


def test_a_slice_is_created_recreated_after_a_preemption_and_deleted_at_the_end(tmp_path, cloud):
    (cloud.folder / "full").touch()
    run = Run(tmp_path, spot=True).submit()
    wait_for(lambda: run.progress() == ("queued", None, "pod is WAITING_FOR_RESOURCES"))
    (cloud.folder / "full").unlink()
    run.starts(1)
    assert run.tpu.logs(run.handle, 0) == "hello from 0\n"

    (cloud.folder / "refuse-describe").write_text("Reauthentication failed")
    wait_for(lambda: "Reauthentication failed" in run.progress().detail)
    (cloud.folder / "refuse-describe").unlink()

    (cloud.folder / "refuse-create").write_text("Quota exhausted")
    cloud.gcloud("preempt", "pod")
    wait_for(lambda: len(cloud.calls("create")) > 2)
    (cloud.folder / "refuse-create").unlink()
    run.starts(2)
    assert run.end(0) == ("ended", 0, "")
    assert cloud.resources() == []
    assert all({"--spot", "--project=default-project"} <= set(call) for call in cloud.calls("create"))
    assert run.tpu.logs(run.handle, 0) == "hello from 0\n"
    wait_for(lambda: not cloud.processes())


def shut_down(agent):
    """As systemd does it, to every process of a login."""
    agent = psutil.Process(int(agent))
    for process in [agent, *agent.children()]:
        process.send_signal(signal.SIGHUP)
    agent.terminate()


def test_a_slice_is_kept_through_maintenance_but_one_that_the_user_deletes_is_not_recreated(tmp_path, cloud):
    run = Run(tmp_path, poll_seconds=0.2).submit()
    (cloud.folder / "maintenance").touch()
    shut_down(agent := int(run.starts(1)[0][2]))
    wait_for(lambda: run.progress().detail == "waiting for Google to repair pod")
    assert (tmp_path / "saved").exists()
    wait_for(lambda: agent not in [process.pid for process in cloud.processes()])  # It could have deleted.
    (cloud.folder / "maintenance").unlink()
    run.starts(2)
    assert cloud.calls("delete") == []
    cloud.gcloud("compute", "tpus", "queued-resources", "delete", "pod", "--force")
    assert run.end() == ("ended", 1, "Someone deleted pod.")
    assert (len(cloud.calls("create")), cloud.resources()) == (1, [])


@pytest.mark.slow
def test_a_slice_survives_one_silent_host_but_not_two_without_a_checkpoint(tmp_path, cloud):
    run = Run(tmp_path, max_restarts=2).submit()
    for starts in (1, 2):
        run.starts(starts)
        assert len(cloud.calls("create")) == 1
        agents = Board(run.job.run_dir, load_state(run.job.run_dir).agents)
        agents.end(Outcome(1, f"{HOST_LOST}pod has been silent for 60 s."))
    run.starts(3)
    assert len(cloud.calls("create")) == 2


def test_a_slice_whose_host_stays_away_is_replaced(tmp_path, cloud):
    run = Run(tmp_path).submit()
    agent = run.starts(1)[0][2]
    (cloud.folder / "full").touch()
    cloud.gcloud("grant", "pod")
    (cloud.folder / "refuse-ssh").write_text("Connection timed out")
    shut_down(agent)
    wait_for(lambda: cloud.calls("delete") and cloud.calls("create")[1:])
    wait_for(lambda: run.progress().detail == "pod is WAITING_FOR_RESOURCES")
    assert len(cloud.calls("create")) == 2


@pytest.mark.parametrize(("code", "requests"), [(8, 3), (3, 1)])
def test_only_a_request_that_fails_for_want_of_capacity_is_repeated_beyond_the_limit(
    tmp_path, cloud, code, requests
):
    (cloud.folder / "fail").write_text(json.dumps({"code": code, "message": "No."}))
    run = Run(tmp_path, poll_seconds=0.02).submit()
    wait_for(lambda: len(cloud.calls("create")) == 3 or run.progress().state == "ended")
    assert len(cloud.calls("create")) >= requests
    assert (run.progress() == ("ended", 1, "Google could not provide pod. No.")) == (requests == 1)


def test_an_existing_slice_is_used_and_kept(tmp_path, cloud):
    cloud.create("pod", "--node-count=2", "--node-prefix=theirs", "--type=v5p", "--topology=2x2x1")
    with pytest.raises(InputError, match="exists as 2 x v5p-8"):
        Run(tmp_path, on="v5p:4").submit()
    run = Run(tmp_path, on="v5p:8", slices=2).submit()
    assert sorted(start[:2] for start in run.starts(2)) == [["0/2", "theirs-0-0"], ["1/2", "theirs-1-0"]]
    run.tpu.stop(run.handle)
    assert run.end().status == 75
    wait_for(lambda: not cloud.processes())
    assert (cloud.resources(), cloud.calls("delete")) == (["pod"], [])


def test_another_runs_slice_is_left_alone(tmp_path, cloud):
    cloud.create("pod", "--node-id=pod", "--accelerator-type=v5litepod-4", "--labels=meshrun=run-2")
    with pytest.raises(InputError, match="belongs to the job run-2"):
        Run(tmp_path).submit()


def test_a_failed_run_deletes_its_slice(tmp_path, cloud):
    ending = Run(tmp_path).submit().end(3)
    assert (ending.status, cloud.resources(), len(cloud.calls("create"))) == (1, [], 1)
    assert "exited with status 3" in ending.detail


def test_a_failed_installation_is_reported_without_secrets_and_deletes_the_slice(tmp_path, cloud):
    ending = Run(tmp_path, install=b'echo "no index at $HF_TOKEN" >&2; exit 2').submit().end()
    assert (ending.status, cloud.resources()) == (1, [])
    assert ending.detail.endswith("no index at $HF_TOKEN")


def test_no_agent_starts_without_its_secrets(tmp_path):
    run = Run(tmp_path)
    script = agent_script(Pod(run.tpu.settings, "run-1"), run.job)
    done = subprocess.run(["bash", "-c", script], input=b"", env={"HOME": tmp_path}, capture_output=True)
    assert (done.returncode != 0, b"HF_TOKEN: did not reach this host" in done.stderr) == (True, True)


def test_a_refused_request_is_reported(tmp_path, cloud):
    (cloud.folder / "refuse-create").write_text("Quota exhausted")
    ending = Run(tmp_path).submit().end()
    assert ending.status == 1
    assert ending.detail.endswith("Quota exhausted")


def test_stop_withdraws_a_request_that_still_waits(tmp_path, cloud):
    (cloud.folder / "full").touch()
    run = Run(tmp_path).submit()
    wait_for(cloud.resources)
    run.tpu.stop(run.handle)
    wait_for(lambda: not cloud.processes())
    assert (run.progress().status, cloud.resources()) == (75, [])


def test_without_a_supervisor_stop_saves_and_deletes(tmp_path, cloud):
    run = Run(tmp_path, poll_seconds=0.3).submit()
    run.starts(1)
    run.kill_supervisor()
    assert f"`meshrun stop {run.job.run_dir}` deletes pod" in run.progress().detail
    run.tpu.stop(run.handle)
    assert (run.progress().status, cloud.resources(), (tmp_path / "saved").exists()) == (75, [], True)


def test_launching_again_adopts_and_without_a_supervisor_host_0_deletes(tmp_path, cloud):
    run = Run(tmp_path).submit()
    run.starts(1)
    run.kill_supervisor()
    with pytest.raises(InputError, match="other code"):
        Run(tmp_path, arguments=["train", "run.steps=9"]).submit()

    seen = len(cloud.calls("describe"))
    run.submit()
    wait_for(lambda: len(cloud.calls("describe")) > seen + 2)
    assert (run.progress().state, len(run.starts()), len(cloud.calls("create"))) == ("running", 1, 1)
    cloud.gcloud("preempt", "pod")
    run.starts(2)

    run.kill_supervisor()
    assert run.end(0).status == 0
    wait_for(lambda: not cloud.resources())


@pytest.mark.parametrize(("way", "seed"), [("submit", 0), ("script", 1)])
def test_any_text_arrives_unchanged_on_every_slice_and_secrets_are_written_nowhere(
    tmp_path, cloud, way, seed
):
    pieces = [*" '\"\n\t\\%é*;&|#!`{}=", "  ", "$(touch x)", "$HOME", "%s", "\nEOF\n", "--zone"]
    rng = random.Random(seed)
    text, *texts = ("".join(rng.choices(pieces, k=rng.randint(8, 30))) for _ in range(40))
    slices = {"on": "v5p:8", "slices": 2, "create_flag": ["--node-prefix=part"]}
    run = Run(tmp_path, arguments=["train", *texts, ""], text=text, **slices)
    if way == "script":
        script = run.tpu.render(run.job)
        assert shlex.join(Pod(run.tpu.settings, "run-1").create()) in script
        assert not Path(run.job.run_dir).exists()
        assert not (cloud.folder / "calls").exists()
        assert run.script().returncode == 0
    else:
        run.submit()
    assert sorted(start[:2] for start in run.starts(2)) == [["0/2", "part-0-0"], ["1/2", "part-1-0"]]
    assert not any("(secret)" in word for process in cloud.processes() for word in _command_line(process))
    (tmp_path / "status").write_text("0")
    wait_for(lambda: not cloud.resources() and not cloud.processes())

    for process in (0, 1):
        given = tmp_path / f"given-{process}"
        assert given.read_bytes().decode().split("\0")[:-1] == [*run.job.arguments, text, SECRET]
        given.unlink()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"(secret)" in path.read_bytes()]


def _command_line(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.mark.parametrize("existing", [[], ["pod"]])
def test_a_script_that_fails_deletes_only_what_it_created(tmp_path, cloud, existing):
    for name in existing:
        cloud.create(name, "--node-id=pod", "--accelerator-type=v5litepod-4")
    done = Run(tmp_path, install=b"echo no index >&2; exit 2").script()
    assert (done.returncode, done.stderr, cloud.resources()) == (2, "no index\n", existing)
    assert len(cloud.calls("create")) == 1


def test_a_lost_host_takes_its_slice_out_until_the_supervisor_has_revived_it(tmp_path, cloud):
    run = Run(tmp_path, on="v5p:16", slices=2)
    run.job = dataclasses.replace(run.job, restart=RestartPolicy(smaller=(2,), group=2))
    (agent,) = [int(pid) for _, host, pid in run.submit().starts(4) if host == "pod-0-1"]
    (cloud.folder / "refuse-ssh").write_text("Connection timed out")
    psutil.Process(agent).terminate()
    assert sorted(each[:2] for each in run.starts(6)[4:]) == [["0/2", "pod-1-0"], ["1/2", "pod-1-1"]]
    assert (tmp_path / "slice-3").read_text() == "0/1\n"

    (cloud.folder / "refuse-ssh").unlink()
    assert sorted(each[0] for each in run.starts(10)[6:]) == ["0/4", "1/4", "2/4", "3/4"]
    assert run.end(0).status == 0
    assert len(cloud.calls("create")) == 1
