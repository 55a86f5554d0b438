"""Real agents in processes of their own, with a few lines of bash for workers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from meshrun.launch.agent import board as agent_board
from meshrun.launch.agent.board import BY_USER, Beat, Board, Orders
from tests.gcs import namespace
from tests.support import rows, wait_for

pytestmark = pytest.mark.integration

AGENT = """
import json, pathlib, sys, time
from meshrun.launch.agent.agent import Agent
from meshrun.launch.agent.lead import Assignment
from meshrun.launch.agent.board import Board
from meshrun.launch.restarts import RestartPolicy

process, run_dir, plan = json.loads(sys.argv[1])
plan["restart"] = RestartPolicy(plan["restart"], first_delay=0.01, smaller=plan.pop("smaller", ()))
board = Board(run_dir, "launch")
board.poll_seconds = 0.02
if stall := plan.pop("stall", 0):
    post_orders = board.post_orders
    board.post_orders = lambda orders: (time.sleep(stall), post_orders(orders))
sys.exit(Agent(Assignment(**plan), board, process, pathlib.Path(f"{process}.log")).run())
"""
PRELUDE = """
p=$MESHRUN_PROCESS
echo "$MESHRUN_COORDINATOR $MESHRUN_PROCESSES" >>starts.$p
attempt=$(wc -l <starts.$p)
idle() { echo $$ >pid.$p.$attempt; while :; do sleep 0.05; done; }
await() { until [[ -s $1 ]]; do sleep 0.02; done; }
"""


class Hosts:
    def __init__(self, folder):
        self.folder, self.agents = folder, []
        self.board = Board(str(folder / "run"), "launch")

    def start(self, script, only=(0, 1), run_dir="run", **options):
        plan = {"processes": 2, "restart": 0, "address": "head", "hosts": ["ash", "birch"], **options}
        plan["command"] = ["bash", "-c", PRELUDE + script]
        for process in only:
            argument = json.dumps([process, str(self.folder / run_dir), plan])
            self.agents.append(
                subprocess.Popen([sys.executable, "-P", "-c", AGENT, argument], cwd=self.folder)
            )

    def read(self, name):
        path = self.folder / name
        return wait_for(lambda: path.exists() and path.read_text())

    def workers(self):
        return [int(self.read(f"pid.{process}.1")) for process in range(2)]

    def end(self):
        for agent in self.agents:
            agent.wait(120)
        progress = self.board.progress()
        assert progress.state == "ended"
        return progress.status, progress.detail

    def restarts(self):
        return [
            (row["attempt"], row["host"], row["status"]) for row in rows(self.folder / "run/events.jsonl")
        ]


@pytest.fixture
def hosts(tmp_path):
    yield (hosts := Hosts(tmp_path))
    for agent in hosts.agents:
        agent.kill()
        agent.wait()


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_one_failure_kills_all_and_all_start_again(hosts):
    script = """
    trap 'touch asked-to-save' TERM
    case $p.$attempt in
      0.1) idle ;;
      1.1) await pid.0.1; echo out of memory; exit 3 ;;
      *.2) exit 75 ;;
      *.3) ! kill -0 $(<pid.0.1) ;;
    esac
    """
    hosts.start(script, restart=1, on_end="echo $MESHRUN_STATUS >>ended")
    assert hosts.end() == (0, "")
    assert [(attempt, status) for attempt, _, status in hosts.restarts()] == [(1, 3), (2, 75)]
    assert hosts.restarts()[0][1] == "birch"
    assert hosts.read("starts.0") == hosts.read("starts.1")
    assert hosts.read("starts.0").startswith("head:")
    assert "process 1 on birch exited with status 3.\n  | out of memory" in hosts.read("0.log")
    assert hosts.read("ended") == "0\n"
    assert not (hosts.folder / "asked-to-save").exists()


def test_the_last_failure_is_shown_without_secrets(hosts, monkeypatch):
    monkeypatch.setenv("MESHRUN_SECRETS", "HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", "hf_hunter2")
    hosts.start('((p)) || exit 0; echo "try $attempt: $HF_TOKEN refused"; exit 3', restart=1)
    detail = "In attempt 2, process 1 on birch exited with status 3.\n  | try 2: $HF_TOKEN refused"
    assert hosts.end() == (1, detail)
    assert not any(
        b"hunter2" in path.read_bytes() for path in hosts.folder.glob("run/**/*") if path.is_file()
    )


def test_bad_input_is_never_retried(hosts):
    hosts.start("((p)) || idle; echo no such key; exit 2", restart=5)
    assert hosts.end() == (2, "In attempt 1, process 1 on birch exited with status 2.\n  | no such key")
    assert hosts.restarts() == []


@pytest.mark.parametrize("by", ["user", "host"])
def test_a_stop_has_every_worker_save(hosts, by):
    hosts.start("trap 'echo yes >saved.$p; exit 75' TERM; idle", restart=5)
    hosts.workers()
    assert hosts.board.progress().state == "running"
    hosts.board.request_stop() if by == "user" else hosts.agents[1].terminate()
    assert hosts.end() == (75, BY_USER if by == "user" else "The agent on birch was told to end.")
    assert sorted(path.name for path in hosts.folder.glob("saved.*")) == ["saved.0", "saved.1"]
    assert hosts.restarts() == []


def test_a_shutdown_that_kills_a_worker_as_it_starts_is_no_failure(hosts):
    hosts.start("idle", only=[0], processes=1)
    worker = int(hosts.read("pid.0.1"))
    for pid in (hosts.agents[0].pid, worker):
        os.kill(pid, signal.SIGHUP)
    assert hosts.end() == (75, "The agent on ash was told to end.")


def test_an_agent_that_waits_for_the_storage_is_not_silent(hosts):
    hosts.start("true", silence_seconds=1, stall=1.5)
    assert hosts.end() == (0, "")


@pytest.mark.parametrize(("victim", "name"), [(0, "ash"), (1, "birch")])
def test_a_dead_agent_ends_the_job_and_leaves_no_worker(hosts, victim, name):
    hosts.start("idle", silence_seconds=2, on_end="echo $MESHRUN_STATUS >>ended")
    workers = hosts.workers()
    hosts.agents[victim].kill()
    assert hosts.end() == (1, f"The agent on {name} has been silent for 2 s.")
    wait_for(lambda: all(map(gone, workers)))
    assert hosts.read("ended") == "1\n"


ELASTIC = {
    "processes": 3,
    "hosts": ["ash", "birch", "cedar"],
    "restart": 1,
    "smaller": [2],
    "silence_seconds": 1.5,
}
SAVES = 'trap "exit 75" TERM; echo $p/$MESHRUN_PROCESSES >>roles.$MESHRUN_HOST; while :; do sleep 0.05; done'


def await_roles(hosts, expected):
    def roles(host):
        return (path := hosts.folder / f"roles.{host}").exists() and path.read_text().split()

    wait_for(lambda: all(roles(host) == theirs for host, theirs in expected.items()))


@pytest.mark.parametrize(
    ("victim", "how", "status"), [(0, "kill", None), (1, "kill", None), (0, "terminate", 75)]
)
def test_the_job_goes_on_without_a_host_and_grows_when_it_is_back(hosts, victim, how, status):
    hosts.start(SAVES, only=range(3), **ELASTIC)
    await_roles(hosts, {host: [f"{host}/3"] for host in range(3)})
    getattr(hosts.agents[victim], how)()
    other = 1 - victim
    await_roles(hosts, {other: [f"{other}/3", "0/2"], 2: ["2/3", "1/2"]})
    assert hosts.board.progress()[::2] == ("running", f"without {socket.gethostname()}")

    hosts.start(SAVES, only=[victim], **ELASTIC)
    await_roles(hosts, {victim: [f"{victim}/3"] * 2, 2: ["2/3", "1/2", "2/3"]})
    hosts.board.request_stop()
    assert hosts.end() == (75, BY_USER)
    assert [status for *_, status in hosts.restarts()] == [status, 75]


def test_below_the_minimum_the_job_ends_and_names_the_hosts(hosts):
    hosts.start(SAVES, only=range(3), **ELASTIC, join_seconds=4)
    await_roles(hosts, {host: [f"{host}/3"] for host in range(3)})
    for agent in hosts.agents[:2]:
        agent.kill()
    assert hosts.end() == (1, "The agent on ash, birch is gone, and too few hosts are left.")


@pytest.mark.parametrize(("here", "absent"), [(0, "birch"), (1, "ash")])
def test_a_host_with_another_run_folder_is_named(hosts, here, absent):
    hosts.start("idle", only=[here], join_seconds=0.3, silence_seconds=0.6)
    hosts.start("idle", only=[1 - here], join_seconds=0.3, silence_seconds=0.6, run_dir="elsewhere")
    status, detail = hosts.end()
    assert status == 1
    assert f"No agent appeared on {absent} " in detail
    assert "same folder on every host" in detail
    assert not list(hosts.folder.glob("starts.*"))


def test_a_busy_port_is_named(hosts):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        hosts.start("idle", port=(port := taken.getsockname()[1]))
        assert hosts.end() == (2, f"Port {port} on ash is in use. Choose another.")


def test_progress_notices_that_no_agent_is_left(hosts):
    assert hosts.board.progress().state == "queued"
    hosts.board.post_orders(Orders(1, "head:1", "run", [0, 1], 0, {}))
    hosts.board.post_beat(0, Beat("ash", expires=time.time() - 1))
    assert hosts.board.progress() == ("ended", 1, "The agent on ash has fallen silent.")


def test_a_users_stop_outranks_a_hosts(hosts):
    for reason in ("A host is going down.", BY_USER, "Another host is going down."):
        hosts.board.request_stop(reason)
    assert hosts.board.stop_reason() == BY_USER


def test_storage_that_fails_for_a_moment_is_tried_again(tmp_path, monkeypatch):
    failures, write = [OSError("stale file handle")], agent_board.write_atomically

    def flaky(path, chunks):
        if failures:
            raise failures.pop()
        write(path, chunks)

    monkeypatch.setattr(agent_board, "write_atomically", flaky)
    board = Board(os.fspath(tmp_path), "launch", patience=60)
    board.request_stop()
    assert (board.stop_reason(), failures) == (BY_USER, [])


@pytest.mark.slow
@pytest.mark.skipif(not namespace.available(), reason="gs:// clients need a network namespace")
def test_agents_agree_through_a_bucket(tmp_path):
    command = ["bash", "-c", PRELUDE + "((attempt == 2)) || { ((p)) && exit 3; idle; }"]
    plan = {"command": command, "processes": 2, "restart": 1, "address": "head"}
    arguments = [json.dumps([process, "gs://bucket/run", plan]) for process in range(2)]
    both = 'cd "$1"; "$2" -P -c "$3" "$4" & "$2" -P -c "$3" "$5" && wait $!'
    namespace.run(
        ["bash", "-c", both, "-", tmp_path, sys.executable, AGENT, *arguments], check=True, timeout=120
    )
    assert "exited with status 3" in (tmp_path / "0.log").read_text()
    assert len((tmp_path / "starts.0").read_text().splitlines()) == 2
