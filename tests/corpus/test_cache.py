import gzip
import hashlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorstore as ts

from meshrun.common.errors import InputError
from meshrun.configs import RunConfig
from meshrun.corpus import build, cache, files, load_tokenizer, open_corpus, open_eval, prepare
from meshrun.corpus.cache.packs import SHARD_TOKENS
from meshrun.trainer.past import corpus_after
from tests.corpus.samples import DOCUMENTS, byte_stream, jsonl, run_on, word_tokenizer, write

STORED = Path(__file__).parents[1] / "stored/token-cache-v1"

# A script without a `__main__` guard. It kills itself on reaching the piece named by its argument.
BUILDER = """
import os, signal, sys
from meshrun.configs import RunConfig
from meshrun.corpus import files, prepare
from meshrun.corpus.cache.store import Store

files.PIECE_BYTES = 512
put, stored = Store.put, []
def put_or_die(store, key, value):
    stored.append(key)
    if str(len(stored) - 1) == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
    put(store, key, value)
Store.put = put_or_die
if sys.argv[1] != "never":
    sys.modules["meshrun.corpus.build"].WORKERS = 1
print(prepare(RunConfig(data={"train": "a.jsonl", "cache": "cache"})))
assert not {"jax", "grain", "pyarrow", "huggingface_hub"} & set(sys.modules)
"""


def start_builder(die_at):
    return subprocess.Popen([sys.executable, "-c", BUILDER, str(die_at)], stderr=subprocess.PIPE)


def piece_times():
    return {path.name: path.stat().st_mtime_ns for path in Path("cache").glob("*/packs/*.json")}


def only_source(config):
    (tokens,) = open_corpus(run_on(config)).train.values()
    return tokens


def test_random_reads_from_many_threads_match_the_file(data):
    content = np.random.default_rng(0).integers(32, 127, 5_000_000, np.uint8)
    tokens = only_source(data(train=write("a.txt", content.tobytes())))
    expected = np.append(content, 255)
    edges = [SHARD_TOKENS, 2 * SHARD_TOKENS, len(expected)]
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


@pytest.mark.parametrize("damage", [os.remove, lambda shard: os.truncate(shard, 4)])
def test_a_damaged_cache_is_not_read_as_tokens(damage, stream):
    stream(write("a.txt", "some text"))
    damage(*Path("cache").glob("*/tokens/*/0"))
    with pytest.raises(cache.CacheLost, match=r"is damaged or gone\. The same command rebuilds"):
        stream("a.txt")
    assert stream("a.txt") == stream(write("b.txt", "some text"))


def test_format_1_still_opens_here_and_in_plain_tensorstore(data):
    expected = byte_stream("First document.", "Zweites Stück.")
    stored = only_source(data(train=str(STORED)))
    assert stored.read(0, len(stored)).tolist() == expected
    array = ts.open({"driver": "zarr3", "kvstore": f"file://{STORED}/tokens/"}).result()
    assert array[0, : len(expected)].read().result().tolist() == expected
    # Checkpoints record digests, so today's must equal the stored one.
    write("a.jsonl", jsonl(["First document.", "Zweites Stück."]))
    assert only_source(data(train="a.jsonl")).digest == stored.digest


def test_format_2_still_opens_here_and_in_plain_numpy(data):
    folder, expected = STORED.with_name("token-cache-v2"), byte_stream("First document.", "Zweites Stück.")
    stored = only_source(data(train=str(folder)))
    assert (stored.read(0, 99).tolist(), stored.digest) == (
        expected,
        only_source(data(train=str(STORED))).digest,
    )
    assert np.fromfile(*folder.glob("tokens/*/0"), "<u2").tolist() == expected


@pytest.fixture
def opened_files(monkeypatch):
    names, read = [], build.read_documents
    monkeypatch.setattr(
        build,
        "read_documents",
        lambda span, *rest: names.append(Path(span.file.path).name) or read(span, *rest),
    )
    return names


@pytest.mark.parametrize("seed", range(4))
def test_only_what_is_new_or_changed_is_tokenised(seed, stream, small_pieces, opened_files, monkeypatch):
    rng, corpus = random.Random(seed), {}
    for turn in range(12):
        name = f"{rng.randrange(6)}.jsonl"
        monkeypatch.setattr(files, "PIECE_BYTES", rng.choice([256, 512, 768]))  # As when a corpus grows.
        if removed := name in corpus and len(corpus) > 1 and rng.random() < 0.3:
            os.remove(f"d/{name}")
            del corpus[name]
        else:
            corpus[name] = rng.sample(DOCUMENTS, rng.randint(1, 20))
            os.utime(write(f"d/{name}", jsonl(corpus[name])), (turn, turn))
        opened_files.clear()
        assert stream("d") == byte_stream(*(text for _, texts in sorted(corpus.items()) for text in texts))
        assert set(opened_files) == (set() if removed else {name})


def test_a_finished_cache_is_a_source_once_the_text_is_archived(data, stream, notes):
    write("d/a.jsonl", jsonl(DOCUMENTS))
    folder = str(prepare(run_on(data(train="d")))).splitlines()[0].split(" in ")[1]
    shutil.rmtree("d")
    assert "No file matches any more" in notes("d")
    assert stream("d") == stream(folder) == stream("cache") == byte_stream(*DOCUMENTS)
    assert (
        stream(shutil.move(folder, "elsewhere"))
        == stream("elsewhere", tokenizer="elsewhere")
        == byte_stream(*DOCUMENTS)
    )

    with pytest.raises(InputError, match=r"another tokenizer\. Set data\.tokenizer=.*elsewhere"):
        stream("elsewhere", tokenizer=word_tokenizer(["a", "</s>"]))
    with pytest.raises(InputError, match="made for another task"):
        open_corpus(RunConfig(data=data(train="elsewhere"), task={"name": "sft"}))
    os.remove(*Path("elsewhere").glob("tokens/*/0"))
    with pytest.raises(cache.CacheLost, match="Restore it from a copy"):
        stream("elsewhere")
    assert Path("elsewhere/index.json").exists()


def test_an_id_beyond_the_models_table_is_refused_only_if_the_text_has_it(data):
    words = [*"abcdefghijklmno", "</s>", "<picture>"]
    tokenizer = word_tokenizer(words, special=words[-2:])
    assert open_corpus(run_on(data(train=write("a.txt", "a b"), tokenizer=tokenizer), 16)).vocab_size == 16
    with pytest.raises(InputError, match=r"the id 16, but the model has 16 tokens\. Remove <picture>"):
        open_corpus(run_on(data(train=write("b.txt", "a <picture>"), tokenizer=tokenizer), 16))


def as_first_released(folder, config):
    """The stored cache of format 1, under the name that the first release gave to one of that folder's files."""
    listed = [
        [str(path), path.stat().st_size, str(path.stat().st_mtime_ns)]
        for path in sorted(Path(folder).absolute().iterdir())
    ]
    about = [listed, "text", load_tokenizer(config).fingerprint]
    return shutil.copytree(STORED, f"cache/v1-{hashlib.sha256(json.dumps(about).encode()).hexdigest()[:32]}")


@pytest.mark.parametrize("path", ["d", "d/*.jsonl", "d/a.jsonl"])
def test_a_cache_of_format_1_serves_files_that_are_read_as_they_were(path, data, stream, opened_files):
    write("d/a.jsonl", jsonl(["First document.", "Zweites Stück."]))
    as_first_released("d", data())
    assert (stream(path), opened_files) == (byte_stream("First document.", "Zweites Stück."), [])


def test_a_cache_of_format_1_is_checked_as_a_source(data):
    with pytest.raises(InputError, match="holds the id 255, but the model has 2 tokens"):
        only_source(data(train=str(STORED), tokenizer=word_tokenizer(["a", "</s>"])))


def test_archiving_the_text_never_costs_its_tokens(stream, notes):
    write("d/README.md", "about")
    write("d/a.jsonl", jsonl(["first"]))
    stream("d")
    os.remove("d/a.jsonl")
    assert stream("d") == byte_stream("first")
    write("d/b.jsonl", jsonl(["second"]))
    earlier = re.search(r"1 file\(s\) of its last preparation are gone.* name (\S+)\.", notes("d"))[1]
    assert (stream("d"), stream(earlier)) == (byte_stream("second"), byte_stream("first"))


@pytest.mark.parametrize("held_out", [None, 0.2])
def test_a_run_begun_on_files_that_are_now_read_differently_keeps_its_cache(held_out, data, stream):
    write("d/a.jsonl", jsonl(["First document."]))
    write("d/a.jsonl.bak", "Zweites Stück.")
    config, folder = run_on(data(train="d", eval=held_out)), as_first_released("d", data())
    digest = only_source(data(train=str(STORED), eval=held_out)).digest
    origin = SimpleNamespace(
        config=config, step=2, path="run/checkpoints/2", folder=SimpleNamespace(path="run")
    )
    origin.past_data = {"weights": {"0": {"0": 1.0}}, "digests": {"0": digest}, "skips": []}

    assert stream("d") == byte_stream("First document.")
    corpus = corpus_after(config, None, origin, resuming=True)
    assert (corpus.train["d"].digest, "may read these files differently" in corpus.notes[0]) == (digest, True)
    if held_out:
        assert open_eval(config, None, {"d": digest}).eval["d"].digest == corpus.eval["d"].digest
    shutil.rmtree(folder)
    with pytest.raises(InputError, match=r"its cache is gone.*run\.branch_from=run and a new run\.dir"):
        corpus_after(config, None, origin, resuming=True)
