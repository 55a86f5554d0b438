"""Real launchers and real workers. A worker that hangs would fail its test by the time-out."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest

from meshrun.configs import InputError
from meshrun.launch.job import Job
from meshrun.launch.restarts import RestartPolicy
from meshrun.launch.supervise import supervise

pytestmark = pytest.mark.integration

LAUNCHER = """
import json, sys
from pathlib import Path
from meshrun.launch.job import Job
from meshrun.launch.restarts import RestartPolicy
from meshrun.launch.supervise import supervise
from meshrun.launch import processes
processes.FROZEN_SECONDS = 0.3
fields, policy = json.loads(sys.argv[1]), RestartPolicy(**json.loads(sys.argv[2]))
command, job = fields.pop("command"), Job([], None, "run", restart=policy, **fields)
tell = lambda r: print("restart", r.attempt, r.process, r.status, r.delay, flush=True)
sys.exit(supervise(job, command, Path(), tell))
"""
WORKER = """
import os, signal, socket, subprocess, sys, time
from pathlib import Path
me = int(os.environ["MESHRUN_PROCESS"])
with open(f"starts{me}", "a") as starts:
    print(os.environ["MESHRUN_COORDINATOR"], file=starts)
attempt = len(Path(f"starts{me}").read_text().split())

def meet(name="met"):
    Path(f"{name}{attempt}-{me}").touch()
    while len(list(Path().glob(f"{name}{attempt}-*"))) < int(os.environ["MESHRUN_PROCESSES"]):
        time.sleep(0.01)
"""


@pytest.fixture
def launch(tmp_path):
    launchers = []

    def start(code, *arguments, max_restarts=0, delay=0.01, cwd=tmp_path, policy=None, **job):
        command = [sys.executable, "-Su", "-c", WORKER + textwrap.dedent(code), *arguments]
        job = json.dumps({"command": command, "processes": 2, **job})
        policy = {"max_restarts": max_restarts, "first_delay": delay, **(policy or {})}
        launcher = [sys.executable, "-c", LAUNCHER, job, json.dumps(policy)]
        pipe = subprocess.PIPE
        launchers.append(subprocess.Popen(launcher, cwd=cwd, stdout=pipe, stderr=pipe, text=True))
        return launchers[-1]

    yield start
    for launcher in launchers:
        with launcher:
            launcher.kill()


def finish(launcher):
    out, err = launcher.communicate(timeout=60)
    return launcher.returncode, out, err


def test_workers_get_their_place_and_values_unchanged(launch, tmp_path):
    value = """it's "a b" $HOME"""
    code = """
        names = "MESHRUN_PROCESSES", "VALUE"
        Path(f"seen{me}").write_text("|".join([*map(os.getenv, names), sys.argv[1]]))
        print("out", me)
        print("err", me, file=sys.stderr)
    """
    assert finish(launch(code, value, processes=3, environment={"VALUE": value})) == (0, "out 0\n", "err 0\n")
    assert [(tmp_path / f"seen{i}").read_text() for i in range(3)] == [f"3|{value}|{value}"] * 3


def test_simultaneous_jobs_meet_on_different_ports(launch, tmp_path):
    code = """
        host, port = os.environ["MESHRUN_COORDINATOR"].split(":")
        if me == 0:
            server = socket.create_server((host, int(port)))
            Path(f"../listening{port}").touch()
            server.accept()
        else:
            while len(list(Path("..").glob("listening*"))) < 2:
                time.sleep(0.01)
            socket.create_connection((host, int(port)))
    """
    for name in "ab":
        (tmp_path / name).mkdir()
    jobs = [launch(code, cwd=tmp_path / name) for name in "ab"]
    assert [finish(job)[0] for job in jobs] == [0, 0]


def test_one_failure_among_successes_fails_the_job(launch):
    status, _, err = finish(launch("meet(); time.sleep(0.1 * me); sys.exit(3 * me)"))
    assert status == 1
    assert "process 1 exited with status 3" in err


def test_a_crash_stops_the_peers_and_shows_its_error(launch):
    code = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if me == 2:
            print("waiting for a peer", file=sys.stderr)
        meet()
        if me == 1:
            raise MemoryError("the original")
        time.sleep(600)
    """
    status, _, err = finish(launch(code, processes=3))
    assert status == 1
    assert "[process 1] MemoryError: the original" in err
    assert "waiting for a peer" not in err


@pytest.mark.parametrize("refusing", ["me == 0", "me == 1", "True"])
def test_bad_input_is_told_once_and_never_retried(launch, refusing):
    code = f"""
        time.sleep(0.2 * (1 - me))
        if {refusing}:
            print("no such key", file=sys.stderr)
            sys.exit(2)
    """
    status, out, err = finish(launch(code, max_restarts=3))
    assert (status, out, err.count("no such key")) == (2, "", 1)


def test_failures_restart_with_back_off_up_to_the_limit(launch, tmp_path):
    status, out, err = finish(launch("meet(); me and os.kill(os.getpid(), 9)", max_restarts=2))
    assert (status, out) == (1, "restart 1 1 -9 0.01\nrestart 2 1 -9 0.02\n")
    assert "process 1 died of signal 9" in err
    assert len(set((tmp_path / "starts0").read_text().split())) > 1


def test_status_75_waits_for_all_and_restarts_beyond_the_limit(launch):
    code = """
        time.sleep(0.1 * (1 - me))
        print("saved")
        sys.exit(75 if attempt < 3 else 0)
    """
    status, out, _ = finish(launch(code))
    assert (status, out) == (0, "saved\nrestart 1 0 75 0.01\nsaved\nrestart 2 0 75 0.01\nsaved\n")


@pytest.mark.parametrize("names", ["SIGTERM", "SIGINT", "SIGHUP", "SIGTERM SIGHUP", "SIGHUP SIGTERM"])
def test_a_stopped_launcher_lets_every_worker_save(launch, tmp_path, names):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.1), meet("saved"), sys.exit(75)))
        meet()
        os.write(1, b"ready\\n")
        time.sleep(600)
    """
    launcher = launch(code, max_restarts=3)
    assert launcher.stdout.readline() == "ready\n"
    for name in names.split():
        launcher.send_signal(signal.Signals[name])
    assert finish(launcher) == (75, "", "")
    assert len(list(tmp_path.glob("saved*"))) == 2


def test_a_stop_ends_the_wait_for_a_restart(launch):
    launcher = launch("sys.exit(1)", max_restarts=1, delay=60)
    assert launcher.stdout.readline().startswith("restart")
    launcher.terminate()
    assert finish(launcher)[0] == 75


@pytest.mark.parametrize(("number", "expected"), [(signal.SIGTERM, 1), (signal.SIGKILL, -signal.SIGKILL)])
def test_a_second_signal_or_a_kill_leaves_nothing_behind(launch, number, expected):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"saving for ever\\n"))
        subprocess.Popen(["sleep", "600"])
        meet()
        os.write(1, b"ready\\n")
        time.sleep(600)
    """
    launcher = launch(code, max_restarts=3)
    assert launcher.stdout.readline() == "ready\n"
    launcher.terminate()
    assert launcher.stdout.readline() == "saving for ever\n"
    launcher.send_signal(number)
    # Process 0 and its child hold our pipe, which therefore closes only when both are dead.
    assert finish(launcher)[:2] == (expected, "")


def test_a_frozen_worker_is_asked_for_its_stacks_and_blamed(launch):
    code = """
        import faulthandler
        faulthandler.register(signal.SIGUSR2)
        me and os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)
    """
    status, _, err = finish(launch(code))
    assert status == 1
    assert "[process 1] Current thread" in err
    assert "process 1 was frozen" in err


def test_a_host_that_keeps_failing_rests_and_the_job_grows_again(launch, tmp_path):
    code = """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
        size = int(os.environ["MESHRUN_PROCESSES"])
        if size == 2:
            Path("mended").touch()
            me == 1 and Path("second").write_text(os.environ["MESHRUN_HOST"])
        elif Path("mended").exists():
            sys.exit(0)
        elif me == 1:
            sys.exit(3)
        time.sleep(600)
    """
    launcher = launch(code, processes=3, max_restarts=2, policy={"smaller": [2], "longest_delay": 1.5})
    status, out, _ = finish(launcher)
    assert (status, [line.split()[3] for line in out.splitlines()]) == (0, ["3", "3", "75"])
    assert (tmp_path / "second").read_text() == "2"


def test_impossible_jobs_are_refused(tmp_path):
    with pytest.raises(InputError, match="at least 1"):
        Job([], None, "", processes=0)
    with pytest.raises(InputError, match="0 or more"):
        RestartPolicy(max_restarts=-1)
    with pytest.raises(InputError, match=r"Cannot run .*absent"):
        supervise(Job([], None, str(tmp_path)), [str(tmp_path / "absent")], tmp_path)
