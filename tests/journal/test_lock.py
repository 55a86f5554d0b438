import signal
import subprocess
import sys

import pytest

from meshrun.configs import InputError
from meshrun.journal import RunFolder, lock
from meshrun.journal.lock import RunLock

HOLDER = """
import socket, sys
from meshrun.journal import RunFolder, lock
lock.RENEW_SECONDS = 0.01
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
held = lock.RunLock(RunFolder(sys.argv[1]))
print("held", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    started = []

    def start(host=""):
        command = [sys.executable, "-c", HOLDER, tmp_path, host]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert started[-1].stdout.readline() == b"held\n"
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize("host", ["", "elsewhere"])
def test_a_second_job_is_refused_until_the_first_is_dead(holder, tmp_path, host):
    first = holder(host)
    with pytest.raises(InputError, match=f"in use by another job: process {first.pid} on {host}"):
        RunLock(RunFolder(tmp_path))
    first.kill()
    first.wait()
    with RunLock(RunFolder(tmp_path)):
        pass
    assert not list(tmp_path.glob("claims/[0-9]*"))


def test_a_job_that_was_given_up_for_dead_ends_when_it_wakes(holder, tmp_path):
    first = holder("elsewhere")
    first.send_signal(signal.SIGSTOP)
    with RunLock(RunFolder(tmp_path)):
        first.send_signal(signal.SIGCONT)
        assert first.wait(60) == 2
