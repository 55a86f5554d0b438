"""The real W&B client against a server of ours, in a network namespace that nothing can leave."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from meshrun.common.paths import as_path
from meshrun.common.storage import children
from meshrun.journal import trackers
from meshrun.journal.trackers import relay
from tests.gcs import namespace
from tests.journal.tracked import curves, reader, tracked
from tests.journal.wandb_server import Server
from tests.support import TINY, losses, meshrun, wait_for

ON = "log.wandb=team/project"
KEY = "0123456789" * 4


def in_namespace(test):
    """Calls `test(folder, server)` in a Python of its own there, where it may change what it likes."""

    def outside(tmp_path):
        if not namespace.available():
            pytest.skip("the W&B client needs a network namespace")
        code = f"import runpy; runpy.run_path({__file__!r})[{test.__name__!r}].inside({str(tmp_path)!r})"
        done = namespace.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr

    def inside(path):
        assert namespace.inside()
        server = Server(KEY)
        for name in [name for name in os.environ if name.startswith("WANDB_") or name == "NETRC"]:
            del os.environ[name]
        os.environ.update(WANDB_BASE_URL=server.url, WANDB_ERROR_REPORTING="false", WANDB_API_KEY=KEY)
        os.environ["WANDB__FILE_STREAM_TRANSMIT_INTERVAL"] = "1"  # In place of 15 seconds.
        os.chdir(path)  # The run folder may be the working one.
        test(Path(path), server)
        assert not [
            file for file in Path(path).rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()
        ]

    outside.inside = inside
    return outside


def only_run(server):
    (run,) = wait_for(server.runs.values, 30)
    return run


def clients():
    """wandb's processes in this namespace, whoever their parent is by now."""
    ours = [
        p for p in psutil.process_iter(["environ", "cmdline"]) if "wandb" in "".join(p.info["cmdline"] or [])
    ]
    return [
        p for p in ours if (p.info["environ"] or {}).get("WANDB_BASE_URL") == os.environ["WANDB_BASE_URL"]
    ]


@pytest.mark.cluster
@in_namespace
def test_a_restart_continues_the_run_and_a_rollback_repeats_steps(path, server):
    with tracked(path, ON) as run:
        run.log(1, 2, loss=1)
    there = only_run(server)
    assert (there.entity, there.project, there.name, there.exit_code) == ("team", "project", path.name, 0)
    with pytest.raises(KeyError), tracked(path, ON, "run.steps=777", step=2) as run:  # noqa: PT012
        run.log(3, 4, loss=2)
        wait_for(lambda: there.steps() == [1, 2, 3, 4], 30)
        run.rewind(3)
        run.log(4, 5, loss=3)
        raise KeyError
    assert list(server.runs) == (path / "wandb-id.txt").read_text().split()
    assert [(row["step"], row["loss"]) for row in there.history] == [
        (1, 1),
        (2, 1),
        (3, 2),
        (4, 2),
        (4, 3),
        (5, 3),
    ]
    assert (there.exit_code, there.config["run"]["value"]["steps"], run.complaints) == (1, 777, [])


@pytest.mark.cluster
@in_namespace
def test_a_killed_trainer_leaves_no_client_behind_and_loses_no_row(path, server):
    code = f"from tests.journal.tracked import *\nwith tracked('.', {ON!r}) as run: run.log(1, 2, 3); input()"
    env = os.environ | {"PYTHONPATH": str(namespace.ROOT)}
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, env=env) as trainer:
        there = only_run(server)
        wait_for(lambda: there.summary.get("step") == 3 == len(there.history), 30)
        trainer.kill()
    wait_for(lambda: not clients(), 30)
    del there.history[2:]  # The client uploads a summary ahead of its row.
    with tracked(path, ON, step=3) as run:
        run.log(4)
    assert (only_run(server).steps(), run.complaints) == ([1, 2, 3, 4], [])


@pytest.mark.cluster
@in_namespace
def test_a_refused_or_missing_key_is_one_complaint_that_never_quotes_it(path, server):
    def complaint(step):
        with tracked(path, ON, step=step) as run:
            run.log(step + 1)
        (text,) = run.complaints
        assert KEY not in text
        return text

    server.mood = 401
    assert "no entry for api:$WANDB_API_KEY" in complaint(0)
    del os.environ["WANDB_API_KEY"]
    assert "wandb login" in complaint(1)
    Path("~/.netrc").expanduser().write_text(
        f"machine {server.url.removeprefix('http://')} login user password {KEY}"
    )
    assert "no entry for api:$WANDB_API_KEY" in complaint(2)
    server.mood = "well"
    with tracked(path, ON, step=3) as run:
        run.log(4)
    assert (only_run(server).steps(), run.complaints) == ([1, 2, 3, 4], [])


@pytest.mark.slow
@in_namespace
def test_a_refusal_in_mid_run_is_noticed_and_made_good(path, server):
    relay.RETRY_SECONDS = 0
    with tracked(path, ON) as run:
        run.log(step := 1)
        wait_for(only_run(server).steps, 30)
        server.mood = 403
        while not run.complaints and step < 200:  # The client takes up to 15 seconds to say so.
            run.log(step := step + 1)
            time.sleep(0.2)
        server.mood = "well"
    (complaint,) = run.complaints
    assert "refused an upload" in complaint
    assert set(only_run(server).steps()) == set(range(1, step + 1))


@pytest.mark.cluster
@in_namespace
def test_a_server_that_hangs_holds_up_nothing(path, server):
    trackers.CLOSE_SECONDS, server.mood = 0.5, "hanging"
    with tracked(path, ON) as run:
        wait_for(lambda: server.unanswered, 30)
        assert clients()
        run.log(*range(1, 5000), loss=1)
    (complaint,) = run.complaints
    assert "did not answer in time" in complaint
    wait_for(lambda: not clients(), 30)


@pytest.mark.cluster
@in_namespace
def test_both_trackers_continue_a_run_in_a_bucket(path, server):
    bucket = as_path("gs://bucket/run")
    for step, loss in ((0, 1), (2, 2)):
        with tracked(bucket, ON, "log.tensorboard=true", step=step) as run:
            run.log(step + 1, step + 2, step + 3, loss=loss)
        assert not run.complaints
    (path / "tensorboard").mkdir()
    for file in children(bucket / "tensorboard"):
        (path / "tensorboard" / file.name).write_bytes(file.read_bytes())
    assert curves(reader(path)) == {"loss": [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]}
    assert only_run(server).steps() == [1, 2, 3, 3, 4, 5]


@pytest.mark.cluster
@in_namespace
def test_a_resumed_training_run_has_one_curve_in_each_tracker(path, server):
    for steps in (3, 6):
        meshrun("train", *TINY, f"run.dir={path}", f"run.steps={steps}", "log.tensorboard=true", ON)
    expected = list(enumerate(losses(path), 1))
    assert len(expected) == 6
    assert curves(reader(path))["loss"] == expected
    assert [(row["step"], row["loss"]) for row in only_run(server).history] == expected
