"""What a bucket bills for without showing it, and what one slow request costs."""

import json
import os
import time
from urllib.request import Request, urlopen

import pytest

from meshrun.cli.main import run
from meshrun.diagnostics.doctor import report, storage
from meshrun.launch.agent.board import BY_USER, Board

pytestmark = pytest.mark.integration


def ask(method, path, body=None):
    request = Request(f"{os.environ['STORAGE_EMULATOR_HOST']}/{path}", body, method=method)
    with urlopen(request) as reply:
        return json.loads(reply.read() or "null")


def test_the_board_makes_one_request_at_a_time_and_repeats_one_that_stalls():
    board, began = Board("gs://bucket/run", "launch", patience=3), time.monotonic()
    board.poll_seconds = 0
    board.request_stop("first")
    before = len(ask("GET", "requests"))
    assert (board.stop_reason(), board.outcome()) == ("first", None)
    board.keep_hosts()
    assert [method for method, _ in ask("GET", "requests")[before + 1 :]] == ["GET", "GET", "POST"]

    ask("POST", "stall")
    board.request_stop()
    ask("POST", "stall")
    board.keep_hosts()
    assert board.stop_reason() == BY_USER
    assert time.monotonic() - began < 30  # By itself, gcsfs waits 60 s.


@pytest.mark.slow
def test_the_doctor_warns_of_soft_delete(capsys, monkeypatch):
    def warnings(bucket):
        run(["doctor", f"run.dir=gs://{bucket}/run", "--json"])
        return json.loads(capsys.readouterr().out)["warnings"]

    monkeypatch.setattr(storage, "_BYTES", 1 << 16)
    monkeypatch.setattr(report, "_examine_devices", lambda _: None)
    (warning,) = warnings("bucket")
    assert "billed for 7 more days" in warning
    assert warning.endswith("gcloud storage buckets update gs://bucket --clear-soft-delete")
    assert warnings("read-only") == warnings("absent") == []
    ask("PATCH", "storage/v1/b/bucket", b'{"softDeletePolicy": {"retentionDurationSeconds": "0"}}')
    assert warnings("bucket") == []
