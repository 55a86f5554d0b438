"""`meshrun launch ssh` against two real sshd, in private namespaces."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import MESHRUN, TINY, kept_steps, losses, meshrun, rows, wait_for

pytestmark = pytest.mark.cluster
LAUNCH = ["launch", "ssh", "--cpu-devices", "1", *TINY]


def install():
    """Returns sshd, which is only unpacked: installing its package would start a server on this machine."""
    root = Path(tempfile.gettempdir(), "meshrun-test-sshd")
    if not (root.exists() and shutil.which("ssh") and shutil.which("ip")):
        apt = "apt-get -qq -o DPkg::Lock::Timeout=300 -o APT::Sandbox::User=root"
        script = f"""
            {apt} update || true  # It waits for no lock, and another test may be updating.
            {apt} install -y --no-install-recommends openssh-client iproute2 libwrap0
            {apt} download openssh-server
            dpkg-deb -x *.deb unpacked
            [ -e {root} ] || mv unpacked {root}
        """
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
            subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, check=True)
    return root / "usr/sbin/sshd"


class Cluster:
    def __init__(self, first: psutil.Process, state: Path):
        self.first, self.state = first, state
        self.enter = ["nsenter", f"--target={first.pid}", "--net", "--mount", "--pid", f"--wdns={state}"]

    def run(self, *command, status=0, **variables):
        environment = os.environ | {"PATH": f"{self.state}/bin:{os.environ['PATH']}", **variables}
        done = subprocess.run(
            [*self.enter, *map(str, command)], capture_output=True, text=True, env=environment, timeout=400
        )
        assert done.returncode == status, done.stderr
        return done

    def meshrun(self, *arguments, **options):
        return self.run(*MESHRUN, *arguments, **options)

    def status(self, run):
        return json.loads(self.meshrun("status", run, "--json").stdout)

    def processes(self, command):
        """Those that run this command of meshrun."""
        found = []
        for process in self.first.children(recursive=True):
            try:
                found += [process] * (process.cmdline()[3:5] == ["meshrun.cli", command])
            except psutil.NoSuchProcess:
                continue
        return found


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    state = tmp_path_factory.mktemp("ssh")
    unshare = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    command = [*unshare, "bash", Path(__file__).with_name("start-ssh.sh"), install(), state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as servers:
        assert servers.stdout.readline() == "ready\n"
        yield Cluster(psutil.Process(servers.pid).children()[0], state)


@pytest.fixture(autouse=True)
def _no_job_left(cluster):
    yield
    for agent in cluster.processes("agent"):
        agent.kill()


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    run = tmp_path_factory.mktemp("reference")
    meshrun("train", *TINY, f"run.dir={run}")
    return losses(run)


def test_two_hosts_give_the_losses_of_one_process(cluster, one_process, tmp_path):
    run = tmp_path / 'it\'s "a b" $HOME 100%'
    done = cluster.meshrun(*LAUNCH, "--hosts", "first,root@birch", "--wait", f"run.dir={run}")
    assert losses(run) == pytest.approx(one_process, rel=1e-5)
    assert "loss" in done.stderr
    assert cluster.status(run)["state"] == "finished"
    wait_for(lambda: not cluster.processes("agent"))


def test_the_dry_runs_job_survives_a_kill_and_stops_on_request(cluster, one_process, tmp_path):
    run, secret = tmp_path / "run", {"HF_TOKEN": "hf_hunter2"}
    endless = [f"run.dir={run}", "run.steps=1000000", "optimizer.decay_steps=6", "checkpoint.every=50"]
    script = cluster.meshrun(*LAUNCH, "--hosts", "ash,birch", "--dry-run", *endless, **secret).stdout
    assert not run.exists()
    (tmp_path / "launch.sh").write_text(script)
    cluster.run("bash", tmp_path / "launch.sh", **secret)

    wait_for(lambda: kept_steps(run), 300)
    assert cluster.status(run)["state"] == "running"
    workers = {worker.environ()["MESHRUN_PROCESS"]: worker for worker in cluster.processes("train")}
    assert workers["1"].environ()["HF_TOKEN"] == "hf_hunter2"
    assert not any(
        "hunter2" in str(each.cmdline()) for each in [*workers.values(), *cluster.processes("agent")]
    )
    workers["1"].kill()

    def events(name):
        return [row for row in rows(run / "events.jsonl") if row["event"] == name]

    [restart] = wait_for(lambda: events("restart"))
    assert (restart["host"], restart["status"]) == ("birch", -9)
    saved = kept_steps(run)[-1]
    wait_for(lambda: kept_steps(run)[-1] > saved, 300)
    assert [row["step"] for row in events("restore")] == [saved]
    assert "process 1 on birch died of signal 9" in cluster.meshrun("logs", run).stdout

    cluster.meshrun("stop", run)
    wait_for(lambda: not cluster.processes("agent"))
    status = cluster.status(run)
    assert (status["state"], status["step"]) == ("stopped", kept_steps(run)[-1])
    assert [row["step"] for row in rows(run / "metrics.jsonl")] == list(range(1, status["step"] + 1))
    assert losses(run)[:6] == pytest.approx(one_process, rel=1e-5)
    written = [path for root in (tmp_path, cluster.state) for path in root.rglob("*") if path.is_file()]
    assert not [path for path in written if b"hunter2" in path.read_bytes()]


def test_an_unreachable_host_is_named(cluster, tmp_path):
    done = cluster.meshrun(*LAUNCH, "--hosts", "ash,192.0.2.3", f"run.dir={tmp_path}", status=2)
    assert "Cannot use 192.0.2.3," in done.stderr
    assert not cluster.processes("agent")


def test_a_busy_port_is_named(cluster, tmp_path):
    done = cluster.meshrun(*LAUNCH, "--hosts", "ash,birch", "--port", "22", f"run.dir={tmp_path}", status=2)
    assert "ash: Port 22 is in use." in done.stderr
    assert not cluster.processes("agent")


def test_a_host_that_does_not_share_the_run_folder_is_named(cluster):
    done = cluster.meshrun(*LAUNCH, "--hosts", "ash,birch", "run.dir=unshared/run", status=2)
    assert f"birch: {cluster.state}/unshared/run is not the launching machine's folder" in done.stderr
    assert not cluster.processes("agent")
