"""A real file system that fills up, in a mount namespace of its own."""

import subprocess

import pytest

from tests.support import MESHRUN, TINY

pytestmark = pytest.mark.cluster

SCRIPT = """
mount -t tmpfs -o size=4m none "$0" && cd "$0"
"$@" run.steps=3 || exit
free=$(df --output=avail . | tail -n 1)
head -c $((free - 100))K /dev/zero >ballast
"$@" run.steps=6; echo "status $?" $(ls run/checkpoints)
rm ballast
"$@" run.steps=6; echo "status $?" $(ls run/checkpoints)
"""


def test_a_full_disk_is_reported_and_costs_no_checkpoint(tmp_path):
    train = [*MESHRUN, "train", *TINY, "run.dir=run", "checkpoint.keep=1"]
    done = subprocess.run(
        ["unshare", "--mount", "bash", "-c", SCRIPT, tmp_path, *train],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout == "status 1 3\nstatus 0 6\n", done.stderr
    assert f"meshrun: Cannot save {tmp_path}/run/checkpoints/6" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_wholly_full_disk_is_named(tmp_path):
    script = 'mount -t tmpfs -o size=1m none "$0" && cd "$0"; cat /dev/zero >ballast 2>/dev/null; "$@"'
    command = ["unshare", "--mount", "bash", "-c", script, tmp_path, *MESHRUN, "train", *TINY, "run.dir=run"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "No space left on device" in line) == (2, True)
