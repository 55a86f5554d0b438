"""The relay, and event files as TensorBoard's own reader sees them."""

import sys
import threading
import time

import pytest

from meshrun.configs import InputError
from meshrun.journal import trackers
from meshrun.journal.trackers import check_trackers, relay, to_tensorboard
from tests.journal.tracked import curves, reader, tracked
from tests.support import tiny, wait_for

ON = "log.tensorboard=true"


def test_each_finite_number_becomes_a_point(tmp_path):
    row = {
        "loss": 2.5,
        "tokens": 2**40,
        "mfu": None,
        "grad_norm": float("nan"),
        "load": [0.25, 0.75],
        "a": "b",
    }
    with tracked(tmp_path, ON) as run:
        run.log(1, **row)
    expected = {"loss": 2.5, "tokens": 2**40, "load/0": 0.25, "load/1": 0.75}
    assert curves(reader(tmp_path)) == {name: [(1, value)] for name, value in expected.items()}
    assert not run.complaints


def test_each_step_stands_once_after_a_restart_and_a_rollback(tmp_path):
    with tracked(tmp_path, ON) as run:
        run.log(1, 2, 3, loss=1)
        run.log(4, loss=1, eval_loss=1)
    watching = reader(tmp_path)
    assert curves(watching)["eval_loss"] == [(4, 1)]
    with tracked(tmp_path, ON, step=2) as run:
        run.log(3, 4, 5, 6, loss=2)
        wait_for(lambda: curves(watching)["loss"][-1] == (6, 2), 10)
        run.rewind(3)
        run.log(4, 5, loss=3)
    expected = {"loss": [(1, 1), (2, 1), (3, 2), (4, 3), (5, 3)]}
    assert curves(watching) == curves(reader(tmp_path)) == expected
    assert not run.complaints


def test_a_run_that_had_no_tracker_gets_its_whole_curve(tmp_path):
    with tracked(tmp_path) as run:
        run.log(*range(1, 1202), loss=1)
    assert not (tmp_path / "tensorboard").exists()
    for _ in range(2):
        with tracked(tmp_path, ON, step=1200):
            pass
        assert curves(reader(tmp_path)) == {"loss": [(step, 1) for step in range(1, 1201)]}


@pytest.mark.parametrize(
    "tear",
    [lambda b: b[:-3], lambda b: b[:-45], lambda b: b[:-20] + bytes(99), lambda b: b[:30], lambda b: b""],
    ids=["in a checksum", "a record and more", "zeros", "in the first record", "empty"],
)
def test_what_a_torn_file_lost_is_written_again(tmp_path, tear):
    for step in (0, 2):
        with tracked(tmp_path, ON, step=step) as run:
            run.log(step + 1, step + 2, loss=1)
    newest = max((tmp_path / "tensorboard").iterdir())
    newest.write_bytes(tear(newest.read_bytes()))
    with tracked(tmp_path, ON, step=4) as run:
        run.log(5, loss=1)
    assert curves(reader(tmp_path)) == {"loss": [(step, 1) for step in range(1, 6)]}
    assert not run.complaints


@pytest.mark.parametrize("pause", [0, 1000], ids=["at the next row", "at the end"])
def test_an_unwritable_folder_gives_one_complaint_and_is_filled_later(tmp_path, monkeypatch, pause):
    monkeypatch.setattr(relay, "RETRY_SECONDS", pause)
    (tmp_path / "tensorboard").touch()  # Permissions would not stop root.
    with tracked(tmp_path, ON) as run:
        for step in (1, 2, 3):
            run.log(step, loss=1)
            time.sleep(0.02)
        wait_for(lambda: run.complaints, 10)
        (tmp_path / "tensorboard").unlink()
        run.log(4, loss=1)
        if not pause:
            wait_for(lambda: list(tmp_path.glob("tensorboard/*")), 10)
    (complaint,) = run.complaints
    assert complaint.startswith("TensorBoard lacks metrics")
    assert str(tmp_path / "tensorboard") in complaint
    assert curves(reader(tmp_path)) == {"loss": [(step, 1) for step in (1, 2, 3, 4)]}


def test_a_rollback_during_a_failure_is_not_forgotten(tmp_path, monkeypatch):
    with tracked(tmp_path, ON) as run:
        run.log(1, 2, 3, loss=1)
    with monkeypatch.context() as patch:
        patch.setattr(to_tensorboard, "make_folder", lambda _: 1 / 0)
        with tracked(tmp_path, ON, step=3) as run:
            wait_for(lambda: run.complaints, 10)
            run.rewind(1)
            run.log(2, 3, 4, loss=2)
            patch.undo()
    assert curves(reader(tmp_path)) == {"loss": [(1, 1), (2, 2), (3, 2), (4, 2)]}


def test_a_tracker_that_hangs_holds_up_only_the_end_and_hides_no_error(tmp_path, monkeypatch):
    released, answered = threading.Event(), []
    monkeypatch.setattr(to_tensorboard.EventFiles, "write", lambda *_: answered.append(released.wait(30)))
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.2)
    with pytest.raises(KeyError), tracked(tmp_path, ON) as run:  # noqa: PT012
        run.log(1, 2, loss=1)
        run.rewind(1)
        raise KeyError
    assert not answered
    (complaint,) = run.complaints
    assert "did not answer in time" in complaint
    released.set()


@pytest.mark.parametrize(("key", "library"), [("tensorboard", "tensorboardX"), ("wandb", "wandb")])
def test_a_missing_extra_is_refused(tmp_path, monkeypatch, key, library):
    on, off = tiny(ON, "log.wandb=project").log, tiny().log
    check_trackers(on)
    monkeypatch.setitem(sys.modules, library, None)
    check_trackers(off)
    with pytest.raises(InputError, match=f"log.{key} needs {library}. Install meshrun's `{key}` extra"):
        check_trackers(on)


def test_a_folder_named_wandb_is_not_the_library(tmp_path, monkeypatch):
    log = tiny("log.wandb=project").log
    (tmp_path / "wandb").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        with pytest.raises(InputError):
            check_trackers(log)
