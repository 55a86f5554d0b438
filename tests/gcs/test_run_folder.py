import gc
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

import pytest

from meshrun.common.storage import children
from meshrun.configs import InputError
from meshrun.journal import Journal, RunFolder, find_checkpoint, lines

pytestmark = pytest.mark.integration

RUN = "gs://bucket/runs/a"


def elsewhere(code):
    """Runs code in another process, and so behind the back of this one's listing cache."""
    preamble = f"import os; from meshrun.journal import *; folder = RunFolder({RUN!r})\n"
    return subprocess.run([sys.executable, "-c", preamble + code]).returncode


def names(path):
    return [child.name for child in children(path)]


def steps(folder):
    return [row["step"] for row in folder.metrics()]


def test_orbax_checkpoints_are_committed_restored_and_deleted():
    import jax.numpy as jnp
    import orbax.checkpoint as ocp

    for bucket, reason in {"read-only": "denied", "misspelt": "no such bucket"}.items():
        with pytest.raises(InputError, match=rf"run\.dir: cannot write to gs://{bucket}/run .*{reason}"):
            RunFolder(f"gs://{bucket}/run").check_writable()
    gc.collect()  # A failed upload through a gcsfs file object would crash here.

    folder = RunFolder(RUN)
    folder.check_writable()
    assert not folder.holds_run()
    folder.write_config("run: {}\n")
    with ocp.AsyncCheckpointer(ocp.StandardCheckpointHandler()) as checkpointer:

        def save(step):
            checkpointer.save(folder.checkpoint_path(step), {"w": jnp.arange(6.0) * step})
            checkpointer.wait_until_finished()

        save(1)
        (aside,) = folder.clear_unfinished_checkpoints()
        assert checkpointer.restore(aside, {"w": jnp.zeros(6)})["w"].tolist() == [0, 1, 2, 3, 4, 5]
        for step in (1, 10, 100):
            save(step)
        for step in (1, 10):
            folder.commit_checkpoint(step, {"step": step})
        assert folder.checkpoint_steps() == [1, 10]
        folder.clear_unfinished_checkpoints()
        folder.delete_checkpoint(1)
        assert names(folder.path / "checkpoints") == [aside.name, "10"]
        found, step = find_checkpoint(RUN)
        assert found.checkpoint_record(step) == {"step": 10}
        assert checkpointer.restore(found.checkpoint_path(step), {"w": jnp.zeros(6)})["w"][5] == 50


def test_a_killed_writer_loses_no_flushed_line_and_resumes():
    folder = RunFolder(RUN)
    with Journal(folder) as journal:
        journal.metrics({"step": 1})
    assert (steps(folder), folder.checkpoint_steps()) == ([1], [])
    status = elsewhere("""
journal = Journal(folder)
for step in (2, 3, 4):
    journal.metrics({"step": step})
    journal.event("save", step=step)
    journal.flush()
folder.commit_checkpoint(3, {})
os.kill(os.getpid(), 9)
""")
    assert status == -signal.SIGKILL
    assert (steps(folder), folder.checkpoint_steps()) == ([1, 2, 3, 4], [3])

    with Journal(folder) as journal:
        journal.rewind(3)
        journal.metrics({"step": 4, "again": True})
        while len(folder.metrics()) < 4:  # No flush: the journal's own thread stores the line.
            time.sleep(0.05)
        journal.metrics({"step": 5})
    stored = [json.loads(line) for line in folder.metrics_path.read_text().splitlines()]
    assert stored == [{"step": 1}, {"step": 2}, {"step": 3}, {"step": 4, "again": True}, {"step": 5}]
    assert [json.loads(line)["step"] for line in folder.events_path.read_text().splitlines()] == [2, 3, 4]
    assert names(folder.path) == ["checkpoints", "events.jsonl", "metrics.jsonl"]


def test_writes_stay_small_and_faults_neither_lose_nor_repeat_lines(monkeypatch):
    def unavailable(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(lines, "SEGMENT_BYTES", 40)
    monkeypatch.setattr(lines, "WRITE_SECONDS", 0.001)
    folder = RunFolder(RUN)
    journal = Journal(folder)
    for step in range(1, 100):
        journal.metrics({"step": step})
        journal.flush()
    with urllib.request.urlopen(os.environ["STORAGE_EMULATOR_HOST"] + "/writes") as reply:
        assert max(size for _, size in json.load(reply)) < 60

    with monkeypatch.context() as patch:
        patch.setattr(lines, "write_atomically", unavailable)
        journal.metrics({"step": 100})
        with pytest.raises(ConnectionError):
            journal.flush()
    with monkeypatch.context() as patch:  # Stops between merging the segments and deleting them.
        patch.setattr(type(folder.path), "rmtree", unavailable)
        with pytest.raises(ConnectionError):
            journal.close()
    assert names(folder.path) == ["events.jsonl", "metrics.jsonl", "metrics.segments"]
    assert steps(folder) == list(range(1, 101))
    with Journal(folder) as journal:
        journal.rewind(50)
    assert steps(folder) == list(range(1, 51))

    with Journal(folder) as journal:  # Beyond 5 MiB, gcsfs uploads in another way.
        journal.metrics({"step": 51, "padding": "x" * 6 * 2**20})
    assert steps(folder) == list(range(1, 52))


def test_a_lost_shard_is_explained_and_rebuilt_wherever_tensorflow_is_installed(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise SystemExit('etils took TensorFlow')")
    (tmp_path / "a.txt").write_text("some text")
    script = """
import etils.epath, pytest
etils.epath.gpath._is_tf_installed()
from meshrun.common.storage import Path, children
from meshrun.configs import RunError, load_config
from meshrun.corpus import open_corpus

def read():
    config = load_config("quickstart", ["data={train: a.txt, cache: gs://bucket/cache, seq_len: 2}"])
    return bytes(open_corpus(config).train["a.txt"].read(0, 9).tolist())

assert children(Path("gs://bucket/cache")) == [] and read() == b"some text"
(children(children(Path("gs://bucket/cache"))[0] / "tokens")[0] / "0").unlink()
with pytest.raises(RunError, match="damaged or gone. The same command rebuilds"):
    read()
assert read() == b"some text"
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
