"""The ssh launcher, with a stand-in `ssh` that runs commands here. tests/cluster has the real one."""

import dataclasses
import json
import os
import shutil
import subprocess
import time
import uuid

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from meshrun.cli.arguments import parse
from meshrun.cli.main import build_parser, run
from meshrun.configs import InputError
from meshrun.journal import RunFolder
from meshrun.launch.agent.board import Beat, Board, Orders, Outcome
from meshrun.launch.job import Job
from meshrun.launch.record import Launch, load_launch
from meshrun.launch.restarts import RestartPolicy
from meshrun.launch.site import validated
from meshrun.launch.snapshot import Snapshot
from meshrun.launch.ssh.launcher import Ssh, SshSettings
from tests.support import wait_for

# Like the real one, it joins its words for a shell, and forwards no environment.
SSH = """#!/bin/bash
echo "$*" >>"$HOSTS/command-lines"
shift
while [[ $1 == -o ]]; do shift 2; done
host=$1; shift
echo >>"$HOSTS/calls.$host"
if [[ $host == down || ($host == flaky && $(wc -l <"$HOSTS/calls.$host") == 3) ]]; then
  echo "ssh: connect to host $host port 22: No route to host" >&2; exit 255
fi
exec env -i PATH=/usr/bin:/bin HOME="$HOSTS/$host" SSH_CONNECTION="192.0.2.9 1 ${ARRIVES_AT:-192.0.2.1} 22" sh -c "$*"
"""
# In the agent's place: keeps its arguments and environment.
RECORDER = b"""
[[ $1 == agent ]] || exit 0
echo "log of $MESHRUN_PROCESS"
env -0 >~/environment; printf '%s\\0' "$@" >~/draft; mv ~/draft ~/arguments
"""
JOB = Job(["train"], Snapshot({"start.sh": RECORDER}), run_dir="", processes=2)
AWKWARD = [
    "'",
    '"',
    " ",
    "\n",
    "\r",
    "\t",
    "\\",
    "$(touch x)",
    "`id`",
    "$HOME",
    "%s",
    "!",
    "*",
    "}",
    "#",
    "é",
    "\x01",
    "\x7f",
]
texts = st.lists(st.sampled_from(AWKWARD) | st.characters(min_codepoint=1, codec="utf-8"), max_size=8).map(
    "".join
)


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("HOSTS", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def ssh(**values):
    return Ssh(validated(SshSettings, values, "launch ssh"))


def job_in(folder, **changes):
    return dataclasses.replace(JOB, run_dir=str(folder), **changes)


def received(home):
    """The agent's parsed arguments and its environment."""
    wait_for((home / "arguments").exists)
    words, variables = (
        (home / name).read_bytes().decode().split("\0")[:-1] for name in ("arguments", "environment")
    )
    return parse(build_parser(), words), dict(variable.split("=", 1) for variable in variables)


@settings(
    max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(texts)
@example('it\'s "a b" $HOME')
@example("".join(AWKWARD) + "\n")
def test_any_text_arrives_as_it_is(hosts, text):
    host, secret = uuid.uuid4().hex, f"hunter2{text}"
    arguments = ["train", f"run.name={text}", "--cpu-devices", "2"]
    run_dir = hosts / f"run{text.replace('/', '')}"
    job = job_in(
        run_dir, processes=1, arguments=arguments, environment={"A": text}, secrets={"HF_TOKEN": secret}
    )
    script = ssh(hosts=host)._script(job)
    subprocess.run(["bash", "-s"], input=script.encode(), env=os.environ | job.secrets, check=True)
    args, environment = received(hosts / host)
    assert (args.arguments, args.run_dir) == (arguments, job.run_dir)
    assert (environment["A"], environment["HF_TOKEN"]) == (text, secret)
    assert "hunter2" not in script + (hosts / "command-lines").read_text()
    assert not (hosts / "x").exists()


def test_the_dry_run_creates_no_run_and_its_script_records_the_launch(hosts):
    run_dir = hosts / 'it\'s "a b"\n$(id) 100%'
    (hosts / "hostfile").write_text("ash\nme@birch\n")
    script = ssh(host_file="hostfile", parallel=1).render(job_in(run_dir))
    assert not run_dir.exists()
    (hosts / "hostfile").unlink()
    subprocess.run(["bash", "-c", script], check=True)
    _, environment = received(hosts / "me@birch")
    launch = load_launch(RunFolder(run_dir))
    assert (environment["MESHRUN_PROCESS"], environment["MESHRUN_LAUNCH"]) == ("1", launch.handle["launch"])
    assert launch.launcher.logs(launch.handle, 1) == "log of 1\n"
    assert launch.progress(1).state == "queued"
    assert launch.launcher.progress(launch.handle | {"time": 0}, 1)[:2] == ("ended", 1)


@pytest.mark.parametrize(
    ("arrives_at", "given", "address"),
    [("192.0.2.1", None, "192.0.2.1"), ("127.0.1.1", None, ""), ("192.0.2.1", "ash-ib", "ash-ib")],
)
def test_the_coordinators_address_is_one_that_others_can_reach(
    hosts, monkeypatch, arrives_at, given, address
):
    monkeypatch.setenv("ARRIVES_AT", arrives_at)
    ssh(hosts="alias", address=given).submit(job_in(hosts / "run", processes=1))
    assert received(hosts / "alias")[1]["MESHRUN_ADDRESS"] == address


def test_a_host_says_which_paths_it_lacks(hosts, capfd):
    paths = {f"{hosts}/*/[ab].txt": "data.train", f"{hosts}/it's $(absent)/*.txt": "data.eval"}
    ssh(hosts="ash").submit(job_in(hosts / "run", processes=1, paths=paths))
    [line] = capfd.readouterr().err.splitlines()
    assert line.startswith(f"ash: warning: data.eval is {hosts}/it's $(absent)/*.txt, which this host")


@pytest.mark.parametrize("flags", [[], ["--follow"]])
def test_ssh_gets_a_records_options_only_if_they_are_the_users_own(hosts, capsys, flags):
    handle, record = {"run_dir": str(hosts / "run"), "launch": "one", "time": 0}, hosts / "run/launch.json"
    Launch("ssh", ssh(hosts="ash", option=["Port=2222"]), handle, 1.0).save(RunFolder("run").launch_path)
    assert run(["logs", "run", *flags]) == 0
    assert "-o Port=2222" in (hosts / "command-lines").read_text()

    (hosts / "command-lines").unlink()
    record.write_text(record.read_text().replace("Port=2222", "ProxyCommand=theirs"))
    assert [run(["logs", "run", *flags]), run(["status", "run"]), run(["stop", "run"])] == [2, 0, 0]
    assert "['ProxyCommand=theirs']" in capsys.readouterr().err
    assert not (hosts / "command-lines").exists()
    assert run(["logs", "run", "--trust", *flags]) == 0
    assert "-o ProxyCommand=theirs" in (hosts / "command-lines").read_text()


def test_someone_elses_launch_without_options_is_read_with_no_agent_forwarded(hosts):
    handle = {"run_dir": "/moved", "launch": "one", "time": 0}
    record = {"format": 1, "launcher": "ssh", "settings": {"hosts": ["ash"]}, "handle": handle, "time": 1}
    (hosts / "launch.json").write_text(json.dumps(record))
    assert run(["logs", "."]) == 0
    assert "-o ForwardAgent=no" in (hosts / "command-lines").read_text()


def test_an_unreachable_host_is_named_before_any_is_touched(hosts, capfd):
    with pytest.raises(InputError, match="Cannot use down,"):
        ssh(hosts="ash,down").submit(job_in(hosts / "run"))
    assert "down: ssh: connect to host down port 22: No route to host" in capfd.readouterr().err
    assert not (hosts / "ash").exists()


def test_a_host_lost_at_the_last_moment_ends_the_agents_of_the_others(hosts):
    with pytest.raises(InputError, match="Cannot start an agent on flaky,"):
        ssh(hosts="ash,flaky").submit(job_in(hosts / "run"))
    launch = received(hosts / "ash")[1]["MESHRUN_LAUNCH"]
    assert Board(str(hosts / "run"), launch).outcome() == (1, "The launch failed.")


def test_a_host_that_was_gone_gets_a_new_agent(hosts):
    job = job_in(hosts / "run", restart=RestartPolicy(smaller=(1,)), secrets={"HF_TOKEN": "hush"})
    board = Board(job.run_dir, ssh(hosts="ash,birch").submit(job)["launch"])
    try:
        received(hosts / "birch")
        shutil.rmtree(hosts / "birch")
        board.post_orders(Orders(1, "ash:1", "run", [0], 0, {}))
        board.post_beat(0, Beat("ash", time.time() + 600))
        board.mark_gone(1)
        _, environment = received(hosts / "birch")
        assert (environment["MESHRUN_PROCESS"], environment["HF_TOKEN"]) == ("1", "hush")
    finally:
        board.end(Outcome(0))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_host_files_as_people_save_them(tmp_path, encoding, newline):
    lines = ["ash slots=8", "# café", "", "  me@birch\tslots = 4 max-slots=8  # spare", "ash", "2001:db8::1"]
    (path := tmp_path / "hosts").write_bytes(newline.join(lines).encode(encoding))
    assert ssh(host_file=str(path)).settings.hosts == ("ash", "me@birch", "2001:db8::1")


@pytest.mark.parametrize(
    "host", ["-oProxyCommand=x", "-u@a", "u@-a", "a b", "a;b", "$(a)", "a:22", "a\nb", "@a", "a/b"]
)
def test_odd_hosts_are_refused(host):
    with pytest.raises(InputError, match="is not HOST or USER@HOST"):
        ssh(hosts=["ash", host])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "either --hosts or --host-file"),
        ({"hosts": "a", "host_file": "empty"}, "either --hosts or --host-file"),
        ({"hosts": ","}, "at least one"),
        ({"hosts": ["a,b", "a"]}, "a is listed twice"),
        ({"hosts": "a", "address": "a:1234"}, "A port goes in --port"),
        ({"host_file": "absent"}, "cannot read the host file absent"),
        ({"host_file": "empty"}, "names no host"),
        ({"host_file": "table"}, "table, line 2: '192.0.2.1 birch' is not"),
    ],
)
def test_bad_settings_are_explained(hosts, values, message):
    (hosts / "empty").write_text("# none yet\n")
    (hosts / "table").write_text("ash\n192.0.2.1 birch\n")
    with pytest.raises(InputError, match=message):
        ssh(**values)
