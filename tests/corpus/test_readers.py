import gzip
import io
import itertools
import json
import lzma
import os
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from meshrun.common.errors import InputError
from meshrun.corpus import files, open_corpus, readers
from tests.corpus.samples import DOCUMENTS, byte_stream, jsonl, run_on, write

LINES = jsonl(DOCUMENTS)


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, row_group_size=7)
    return buffer.getvalue()


RECORD_FILES = {
    "a.jsonl": LINES,
    "a.json": LINES,
    "A.NDJSON": LINES,
    "windows.jsonl": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n \r\n"),
    "unterminated.jsonl": LINES.rstrip(),
    "with-empty.jsonl": jsonl(["", *DOCUMENTS, ""]),
    "a.jsonl.gz": gzip.compress(LINES),
    "members.json.gz": gzip.compress(LINES[:999]) + gzip.compress(LINES[999:]),
    "a.jsonl.zst": zstandard.compress(LINES),
    "frames.jsonl.zstd": zstandard.compress(LINES[:999]) + zstandard.compress(LINES[999:]),
    "a.parquet": parquet(id=range(60), text=DOCUMENTS),
    "dictionary.parquet": parquet(text=pyarrow.array(DOCUMENTS).dictionary_encode()),
}


@pytest.mark.parametrize("name", RECORD_FILES)
def test_each_record_is_one_document(name, stream, small_pieces):
    assert stream(write(name, RECORD_FILES[name])) == byte_stream(*DOCUMENTS)


@pytest.mark.parametrize(
    ("name", "pack"), [("a.txt", bytes), ("a.txt.gz", gzip.compress), ("a.zst", zstandard.compress)]
)
def test_a_text_file_is_one_document(name, pack, stream, small_pieces):
    text = "".join(DOCUMENTS)
    assert stream(write(name, pack(("\ufeff" + text.replace("\n", "\r\n")).encode()))) == byte_stream(text)


def read_pieces(name):
    pieces = files.plan_pieces([files.File(os.path.abspath(name), os.path.getsize(name), "")])
    batches = (batch for piece in pieces for batch in readers.read_batches(piece, "text", lambda _: None))
    return list(itertools.chain.from_iterable(batches))


@settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
@given(
    texts=st.lists(
        st.lists(st.sampled_from([*"a \né日😀", "\r\n"]), min_size=1, max_size=30).map("".join), min_size=1
    )
)
def test_no_boundary_loses_or_repeats_text(texts, data, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 16)
    monkeypatch.setattr(readers, "PASSAGE_BYTES", 8)
    assert [passage.text for passage in read_pieces(write("a.jsonl", jsonl(texts)))] == texts
    parts, firsts, lasts = zip(*read_pieces(write("a.txt", "".join(texts))), strict=True)
    assert "".join(parts) == "".join(texts).replace("\r\n", "\n")
    assert firsts == lasts[::-1] == (True, *[False] * (len(parts) - 1))


def test_a_huge_line_of_text_streams_in_bounded_memory(data):
    config = data(train=write("huge.txt.zst", zstandard.compress(b"x" * 48_000_000)))
    tracemalloc.start()
    (tokens,) = open_corpus(run_on(config)).train.values()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(tokens) == 48_000_001
    assert peak < 32_000_000


def test_the_field_can_be_chosen(stream):
    write("a.jsonl", '{"text": "one", "body": "two"}')
    assert stream("a.jsonl") == byte_stream("one")
    assert stream({"path": "a.jsonl", "field": "body"}) == byte_stream("two")


def test_folders_and_globs_are_read_in_sorted_order(stream):
    for name in ["d/b.txt", "d/a/z.txt", "d/c.md", "d/.hidden.txt", "d/.git/x.txt", "odd[1]/a.txt"]:
        write(name, name)
    write("d/empty.txt", "")
    assert stream("d") == stream("d/**") == byte_stream("d/a/z.txt", "d/b.txt", "d/c.md")
    assert stream("d/**/*.txt") == byte_stream("d/a/z.txt", "d/b.txt")
    assert stream("d/*.txt") == byte_stream("d/b.txt")
    assert stream("odd[1]") == byte_stream("odd[1]/a.txt")


def test_a_readme_is_data_only_among_text_files(stream):
    write("d/README.md", "about")
    write("d/a.txt", "text")
    assert stream("d") == byte_stream("about", "text")
    write("d/b.jsonl", jsonl(["record"]))
    write("d/dataset_info.json", "{\n}")
    write("d/_SUCCESS", "ok")
    assert stream("d") == byte_stream("text", "record")


def test_a_cache_inside_the_source_is_not_data(stream):
    write("a.txt", "text")
    assert stream(".") == stream(".") == byte_stream("text")


def test_a_broken_link_is_not_skipped(stream):
    write("d/a.txt", "text")
    Path("d/b.txt").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"data\.train.*b\.txt"):
        stream("d")


def test_the_standard_library_comes_without_generated_files(stream):
    text = bytes(stream("python-stdlib"))
    assert b"\xff" + Path(io.__file__).read_bytes() + b"\xff" in text
    assert b"\nbuild_time_vars = {" not in text
    assert Path(json.__file__).read_bytes() not in text


BAD_FILES = {
    "broken.jsonl": (LINES + b'\n{"text": "a\n' + LINES + b"{", "line 62: broken JSON"),
    "broken.jsonl.gz": (gzip.compress(LINES + b"{"), "line 61: broken JSON"),
    "nested.jsonl": (b"[" * 100_000, "line 1: broken JSON"),
    "surrogate.jsonl": (rb'{"text": "\ud800"}', "line 1: broken JSON"),
    "array.json": (b'[{"text": "a"}]', "line 1: not a JSON object"),
    "missing.jsonl": (LINES + b'{"id": 1, "body": "a"}', "line 61: no field 'text' .present: 'id', 'body'"),
    "null.jsonl": (b'{"text": null}', "line 1: field 'text' holds null"),
    "list.jsonl": (b'{"text": ["a"]}', r"line 1: field 'text' holds \['a'\]"),
    "latin.jsonl": (LINES + b'{"text": "caf\xe9"}', "line 61: byte 0xE9 is not UTF-8"),
    "latin.txt": (b"line\n" * 300 + b"caf\xe9\n", "line 301: byte 0xE9 is not UTF-8"),
    "utf16.txt": ("text".encode("utf-16"), "line 1: byte 0xFF is not UTF-8"),
    "other.jsonl.xz": (lzma.compress(LINES), "Only .gz and .zst are unpacked"),
    "cut.jsonl.gz": (gzip.compress(LINES)[:-4], "Truncated"),
    "cut.jsonl.zst": (zstandard.compress(LINES)[:-4], "Truncated"),
    "cut.txt.zst": (zstandard.compress(LINES) + zstandard.compress(LINES)[:-4], "Truncated"),
    "plain.jsonl.gz": (LINES, "cannot be read"),
    "cut.parquet": (parquet(text=DOCUMENTS)[:-9], "cannot be read"),
    "missing.parquet": (parquet(id=[1], body=["a"]), "no field 'text' .present: 'id', 'body'"),
    "null.parquet": (parquet(text=[*DOCUMENTS, None]), "row 61: field 'text' holds null"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_named_with_line_and_cause(name, stream, small_pieces):
    content, message = BAD_FILES[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        stream(write(name, content))


def test_an_endless_record_is_refused_without_reading_it(stream):
    os.truncate(write("endless.jsonl", '{"text": "a"}\n{"text": "'), 200 << 30)  # Sparse.
    with pytest.raises(InputError, match="line 2: the record is longer than the limit of 16 MiB"):
        stream("endless.jsonl")


def test_the_record_limit_counts_bytes_in_parquet(stream):
    with pytest.raises(InputError, match=r"row 2: .* 16 MiB"):
        stream(write("long.parquet", parquet(text=["a", "日" * (6 << 20)])))
