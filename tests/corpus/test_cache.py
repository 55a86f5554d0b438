import gzip
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorstore as ts

from meshrun.common.errors import InputError
from meshrun.common.paths import as_path
from meshrun.corpus import build, cache, open_corpus, prepare
from tests.corpus.samples import DOCUMENTS, byte_stream, jsonl, run_on, write

STORED = Path(__file__).parents[1] / "stored/token-cache-v1"

# A script without a `__main__` guard. It kills itself on reaching the piece named by its argument.
BUILDER = """
import os, signal, sys
from meshrun.configs import RunConfig
from meshrun.corpus import cache, files, prepare

files.PIECE_BYTES = 512
put = cache.Store.put
def put_or_die(store, key, value):
    if key == f"pieces/{sys.argv[1]}.json":
        os.kill(os.getpid(), signal.SIGKILL)
    put(store, key, value)
cache.Store.put = put_or_die
if sys.argv[1] != "never":
    sys.modules["meshrun.corpus.build"].WORKERS = 1
print(prepare(RunConfig(data={"train": "a.jsonl", "cache": "cache"})))
assert not {"jax", "grain", "pyarrow", "huggingface_hub"} & set(sys.modules)
"""


def start_builder(die_at):
    return subprocess.Popen([sys.executable, "-c", BUILDER, str(die_at)], stderr=subprocess.PIPE)


def piece_times():
    return {path.name: path.stat().st_mtime_ns for path in Path("cache").glob("*/pieces/*.json")}


def only_source(config):
    (tokens,) = open_corpus(run_on(config)).train.values()
    return tokens


def test_random_reads_from_many_threads_match_the_file(data):
    content = np.random.default_rng(0).integers(32, 127, 5_000_000, np.uint8)
    content[8192:30_000] = 0  # Whole chunks that equal the array's fill value.
    tokens = only_source(data(train=write("a.txt", content.tobytes())))
    expected = np.append(content, 255)
    edges = [8192, cache.SHARD_TOKENS, 2 * cache.SHARD_TOKENS, len(expected)]
    starts = [edge + offset for edge in edges for offset in range(-2100, 2100, 50)]
    with ThreadPoolExecutor(4) as pool:
        for start, row in zip(starts, pool.map(lambda at: tokens.read(at, at + 2049), starts), strict=True):
            assert row.dtype == np.int32
            np.testing.assert_array_equal(row, expected[start : start + 2049])
    np.testing.assert_array_equal(tokens.read(0, len(tokens)), expected)


def test_a_complete_cache_is_opened_without_reading_the_text_or_the_pieces(data, stream, monkeypatch):
    stream(write("a.jsonl", jsonl(DOCUMENTS)))
    monkeypatch.delattr(build, "plan_pieces")
    assert stream("a.jsonl") == byte_stream(*DOCUMENTS)


def test_changed_files_are_tokenised_again(stream):
    assert stream(os.path.dirname(write("d/a.txt", "one"))) == byte_stream("one")
    before = os.stat("d/a.txt").st_mtime_ns
    os.utime(write("d/a.txt", "two"), ns=(before, before + 1000))
    assert stream("d") == byte_stream("two")
    os.utime(write("d/a.txt", "three"), ns=(before, before + 1000))
    assert stream("d") == byte_stream("three")
    write("d/b.txt", "four")
    assert stream("d") == byte_stream("three", "four")


def test_the_digest_follows_the_tokens_alone(data, small_pieces):
    def digest(train, **keys):
        return only_source(data(train=train, **keys)).digest

    original = digest(write("a.jsonl", jsonl(DOCUMENTS)))
    write("moved/0.jsonl.gz", gzip.compress(jsonl(DOCUMENTS[:25])))
    write("moved/1.jsonl", jsonl(DOCUMENTS[25:]))
    assert digest("moved") == original
    others = {
        digest(write("reordered.jsonl", jsonl(DOCUMENTS[::-1]))),
        digest(write("edited.jsonl", jsonl(DOCUMENTS).replace(b"d 31", b"d 13"))),
        digest("a.jsonl", eval=0.1),
        digest("a.jsonl", eval=0.2),
    }
    assert len(others - {original}) == 4


def test_shards_complete_the_cache_between_them(data, stream, small_pieces, monkeypatch):
    config = data(train=write("a.jsonl", jsonl(DOCUMENTS)))
    first = prepare(run_on(config), (2, 3))
    assert not first.complete
    assert "3 of 10 pieces stored; missing shards: 0/3, 1/3" in str(first)
    assert not prepare(run_on(config), (0, 3)).complete
    last = prepare(run_on(config), (1, 3))
    assert last.complete
    assert f"{len(byte_stream(*DOCUMENTS)):,} tokens" in str(last)
    monkeypatch.delattr(build, "plan_pieces")
    assert stream("a.jsonl") == byte_stream(*DOCUMENTS)
    with pytest.raises(InputError, match="--shard 3/3"):
        prepare(run_on(config), (3, 3))


def test_a_killed_build_keeps_its_finished_pieces(stream, small_pieces):
    write("a.jsonl", jsonl(DOCUMENTS))
    with start_builder(die_at=4) as builder:
        assert builder.wait() == -signal.SIGKILL
    finished = piece_times()
    assert len(finished) == 4
    assert stream("a.jsonl") == byte_stream(*DOCUMENTS)
    assert finished.items() < piece_times().items()


def test_processes_can_build_at_once(stream, monkeypatch):
    write("a.jsonl", jsonl(DOCUMENTS * 10))
    for builder in [start_builder("never") for _ in range(2)]:
        assert (builder.communicate()[1], builder.returncode) == (b"", 0)
    monkeypatch.delattr(build, "plan_pieces")
    assert stream("a.jsonl") == byte_stream(*DOCUMENTS * 10)


def test_an_unwritable_cache_is_refused_briefly(stream):
    with pytest.raises(InputError, match=r"data\.cache: cannot .*occupied/cache") as refusal:
        stream(write("a.txt", "text"), cache=write("occupied", "a file") + "/cache")
    assert "source locations" not in str(refusal.value)


@pytest.mark.parametrize("damage", [os.remove, lambda shard: os.truncate(shard, 4100)])
def test_a_damaged_cache_is_not_read_as_tokens(damage, stream):
    stream(write("a.txt", "some text"))
    damage(*Path("cache").glob("*/tokens/c/0/0"))
    with pytest.raises(cache.CacheLost, match=r"is damaged or gone\. The same command rebuilds"):
        stream("a.txt")
    assert stream("a.txt") == stream(write("b.txt", "some text"))


def test_format_1_still_opens_here_and_in_plain_tensorstore(data):
    expected = byte_stream("First document.", "Zweites Stück.")
    stored = cache.open_cached(cache.Store(as_path(STORED)))
    assert stored.read(0, len(stored)).tolist() == expected
    array = ts.open({"driver": "zarr3", "kvstore": f"file://{STORED}/tokens/"}).result()
    assert array[0, : len(expected)].read().result().tolist() == expected
    # Checkpoints record digests, so today's must equal the stored one.
    write("a.jsonl", jsonl(["First document.", "Zweites Stück."]))
    assert only_source(data(train="a.jsonl")).digest == stored.digest
