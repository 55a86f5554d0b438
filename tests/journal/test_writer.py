import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from meshrun.common.storage import write_atomically
from meshrun.journal import Journal, RunFolder


@pytest.fixture
def folder(tmp_path):
    return RunFolder(tmp_path / "run")


def test_lines_are_strict_json_and_readable_at_once(folder):
    with Journal(folder) as journal:
        journal.metrics({"step": np.int32(1), "loss": np.float32("nan"), "sets": {"a": (-math.inf, 0.5)}})
        journal.event("save", name="first", path=folder.path)
        assert folder.metrics_path.read_text() == '{"step": 1, "loss": null, "sets": {"a": [null, 0.5]}}\n'
        (event,) = folder.events()
    assert event.pop("time") > 0
    assert event == {"event": "save", "name": "first", "path": str(folder.path)}


def test_after_a_resume_each_step_stands_once(folder):
    for attempt, start, stop in ((1, 0, 4), (2, 2, 5)):
        with Journal(folder) as journal:
            journal.rewind(start)
            journal.event("start")
            for step in range(start + 1, stop + 1):
                journal.metrics({"step": step, "attempt": attempt})
    with Journal(folder) as journal:
        journal.event("restart")
    assert [(row["step"], row["attempt"]) for row in folder.metrics()] == [
        (1, 1),
        (2, 1),
        (3, 2),
        (4, 2),
        (5, 2),
    ]
    assert [row["event"] for row in folder.events()] == ["start", "start", "restart"]


@pytest.mark.parametrize("torn", [b'{"step": 2, "lo', b'{"step": 2}', b"\0\0\0", b'{"a": "\xc3'])
def test_a_torn_last_line_is_ignored_and_mended(folder, torn):
    folder.check_writable()
    for path in (folder.metrics_path, folder.events_path):
        path.write_bytes(b'{"step": 1}\n' + torn)
    assert folder.metrics() == folder.events() == [{"step": 1}]
    with Journal(folder) as journal:
        journal.metrics({"step": 3})
    assert folder.metrics_path.read_text() == '{"step": 1}\n{"step": 3}\n'
    assert folder.events_path.read_text() == '{"step": 1}\n'


def test_threads_share_a_journal(folder):
    with Journal(folder) as journal, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: journal.event("note", n=n, padding="x" * 10_000), range(200)))
    assert sorted(row["n"] for row in folder.events()) == list(range(200))


def test_an_interrupted_rewrite_leaves_the_old_file(folder):
    def chunks():
        yield b"new"
        raise KeyboardInterrupt

    folder.write_config("old")
    with pytest.raises(KeyboardInterrupt):
        write_atomically(folder.config_path, chunks())
    assert folder.config_path.read_text() == "old"
