import bz2
import gzip
import io
import itertools
import json
import lzma
import os
import sys
import tarfile
import tracemalloc
from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from meshrun.common.errors import InputError
from meshrun.configs import RunConfig
from meshrun.configs.data import Source
from meshrun.corpus import files, open_corpus, readers
from meshrun.corpus.formats import text as text_format
from tests.corpus import samples
from tests.corpus.samples import DOCUMENTS, arrow, byte_stream, jsonl, lines, run_on, table, write

LINES = jsonl(DOCUMENTS)


RECORDS = [{"id": n, "text": text} for n, text in enumerate(DOCUMENTS)]
ROWS = [["id", "text"], *enumerate(DOCUMENTS)]
IDS = [list(text.encode()) for text in DOCUMENTS]


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO(), row_group_size=7)
    return buffer.getvalue()


def tar(name, content):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        (member := tarfile.TarInfo(name)).size = len(content)
        archive.addfile(member, io.BytesIO(content))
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
    "a.jsonlines": LINES,
    "part-00000": LINES,
    "records.txt": LINES,
    "a.jsonl-00001-of-00002": LINES,
    "a.jsonl.bz2": bz2.compress(LINES),
    "really-gzip.jsonl": gzip.compress(LINES),
    "unpacked.jsonl.gz": LINES,
    "powershell.jsonl": LINES.decode().encode("utf-16"),
    "surrogate.jsonl": LINES.replace(b'{"text"', rb'{"title": "\ud83d", "text"'),
    "array.json": json.dumps(RECORDS).encode(),
    "array.jsonl": json.dumps(RECORDS, indent=1).encode(),
    "array.json.gz": gzip.compress(b"\xef\xbb\xbf" + json.dumps(RECORDS, indent=1).encode()),
    "texts.json": json.dumps(DOCUMENTS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}).encode(),
    "jq.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "a.csv": table(ROWS),
    "a.csv.gz": gzip.compress(table(ROWS, quoting=1)),
    "semicolons.csv": b"\xef\xbb\xbf" + table(ROWS, ";"),
    "stated.csv": b"sep=;\r\n" + table(ROWS, ";"),
    "tabs.csv": table(ROWS, "\t"),
    "unicode.tsv": table(ROWS, "\t").decode().encode("utf-16"),
    "one-column.csv": table([["text"], *zip(DOCUMENTS)], ";"),
    "capitals.csv": table([["ID", "Text"], *ROWS[1:]]),
    "typed.csv": b"id, text\n" + table(ROWS[1:]).replace(b',"Record', b', "Record'),
    "excel.txt": table(ROWS, "\t").decode().encode("utf-16"),
    "part-00001": table(ROWS),
    "array": json.dumps(RECORDS).encode(),
    "a-title-like-a-name.csv": table([["Text"], [], *ROWS]),
    "pandas.json": json.dumps(
        {"id": dict(enumerate(range(60))), "text": dict(enumerate(DOCUMENTS))}
    ).encode(),
    "split.json": json.dumps({"columns": ROWS[0], "index": [], "data": ROWS[1:]}).encode(),
    "pandas.parquet.gz": parquet(text=DOCUMENTS),
    "json-column.parquet": parquet(text=pyarrow.array(map(json.dumps, DOCUMENTS), pyarrow.json_())),
    "numpy.csv": table(
        [
            ["input_ids", "attention_mask"],
            *((f"[{' '.join(map(str, ids))} 0]", [1] * len(ids) + [0]) for ids in IDS),
        ]
    ),
    "pandas.csv": table([["", " text"], *ROWS[1:]]),
    "titled.csv": table([["Tides, 2026", ""], ["", ""], *ROWS[:9], [], *ROWS[:1], *ROWS[9:], ["", ""]], ";"),
    "comma-in-a-name.csv": table([["size, in words", "text"], *ROWS[1:]], ";"),
    "a.pq": parquet(text=DOCUMENTS),
    "no-suffix": parquet(text=[text.encode() for text in DOCUMENTS]),
    "stream.arrow": arrow(RECORDS),
    "file.feather": arrow(RECORDS, pyarrow.ipc.new_file),
    "ids.parquet": parquet(input_ids=IDS),
    "ids.csv": table([["input_ids"], *zip(IDS)]),
    "padded.jsonl": lines(
        {"input_ids": [*ids, 255, 0], "attention_mask": [1] * len(ids) + [1, 0]} for ids in IDS
    ),
}


@pytest.mark.parametrize("name", RECORD_FILES)
def test_each_record_is_one_document(name, stream, small_pieces):
    assert stream(write(name, RECORD_FILES[name])) == byte_stream(*DOCUMENTS)


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.txt", bytes),
        ("a.txt.gz", gzip.compress),
        ("a.zst", zstandard.compress),
        ("notepad.txt", lambda text: text.decode()[1:].encode("utf-16")),
    ],
)
def test_a_text_file_is_one_document(name, pack, stream, small_pieces):
    text = "".join(DOCUMENTS)
    assert stream(write(name, pack(("\ufeff" + text.replace("\n", "\r\n")).encode()))) == byte_stream(text)


def read_pieces(name):
    pieces = files.plan_pieces([files.File(os.path.abspath(name), os.path.getsize(name), "")])
    spans = itertools.chain(*pieces)
    return [
        each for span in spans for each in readers.read_documents(span, Source(path=name), Counter(), int)
    ]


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
    monkeypatch.setattr(text_format, "PASSAGE_BYTES", 8)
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


@pytest.mark.parametrize(
    ("name", "pack"), [("a.jsonl", lines), ("a.parquet", samples.parquet), ("a.arrow", arrow)]
)
def test_a_field_can_be_chosen_and_nested(name, pack, stream):
    write(name, pack([{"text": "one", "body": "two", "doc": {"pages": [{"text": "three"}]}, "a.b": "four"}]))
    fields = ("text", "body", "doc.pages.0.text", "a.b")
    assert [stream({"path": name, "field": field}) for field in fields] == [
        *map(byte_stream, ("one", "two", "three", "four"))
    ]
    assert stream({"path": name, "columns": {"text": "doc.pages.0.text"}}) == byte_stream("three")
    with pytest.raises(InputError, match=r"no field 'doc\.title'"):
        stream({"path": name, "field": "doc.title"})


def test_a_field_is_never_ignored(stream):
    assert stream({"path": write("a.csv", "id,text,body\n1,one,two"), "field": "body"}) == byte_stream("two")
    with pytest.raises(InputError, match=r"a\.txt holds no records, so the source's `field`"):
        stream({"path": write("a.txt", "body\none"), "field": "body"})
    assert stream({"path": "a.txt", "field": "body", "format": "csv"}) == byte_stream("one")
    assert stream({"path": "a.csv", "format": "text"}) == byte_stream("id,text,body\n1,one,two")


@pytest.mark.parametrize(
    "text", ["x" * 256 + "mustard", '{"a": 1}\nand prose', "[{a}]", "Well, text\nand, more"]
)
def test_prose_that_begins_oddly_is_still_prose(text, stream):
    assert stream(write("a.txt", text)) == byte_stream(text)


def test_quotes_in_tabs_without_quoting_are_text(stream):
    texts = '"Go," she said', '"unclosed', 'six feet 2"'
    rows = "".join(f"{text}\t1\n" for text in ("text", *texts, '"a ""b"""'))
    assert stream(write("a.tsv", rows)) == byte_stream(*texts, 'a "b"')


def test_what_a_record_loses_is_counted(notes):
    assert "2 empty text(s) left out" in notes(write("a.csv", "id,text\n1,\n2,two\n3,\n"))
    records = [
        {"input_ids": [1, 2], "labels": labels, "attention_mask": [1, 0]} for labels in ([-100, 2], [1, -100])
    ]
    assert "1 record(s) trained whole" in notes(write("a.parquet", samples.parquet(records)))


def test_nested_json_and_nanoseconds_in_columns_do_no_harm(stream):
    content = pyarrow.array(['{"text": "one"}'], pyarrow.json_())
    when = pyarrow.array([1], pyarrow.timestamp("ns"))
    turns = pyarrow.ListArray.from_arrays(
        [0, 1], pyarrow.StructArray.from_arrays([content, when], ["content", "when"])
    )
    write("a.parquet", parquet(turns=turns, when=when))
    assert stream({"path": "a.parquet", "columns": {"text": "turns.0.content.text"}}) == byte_stream("one")


@pytest.mark.parametrize("labels", [(1, 0), ("1", "0"), (1.0, 0.0), ("1.0", "0")])
def test_a_class_is_its_number_however_a_table_spells_it(labels, data):
    write("a.jsonl", lines({"text": "a", "label": label} for label in labels))
    config = RunConfig(
        data=data(train="a.jsonl", seq_len=2), model={"family": "bert", "labels": ["no", "yes"]}
    )
    assert open_corpus(config).train["a.jsonl"].read(0, 6)[::3].tolist() == [2, 1]


def tf_example(**features):
    def field(number, content):
        size = len(content)
        return bytes([number << 3 | 2, *([size] if size < 128 else [size & 127 | 128, size >> 7])]) + content

    entries = (
        field(1, field(1, name.encode()) + field(2, field(1, field(1, text.encode()))))
        for name, text in features.items()
    )
    return field(1, b"".join(entries))


@pytest.mark.parametrize(
    "pack", [str.encode, lambda text: jsonl([text]), lambda text: tf_example(url="a", text=text)]
)
def test_array_records_hold_text_json_or_tf_examples(pack, stream, small_pieces, monkeypatch):
    from array_record.python.array_record_module import ArrayRecordWriter

    monkeypatch.setattr(files, "PIECE_BYTES", 32768)
    writer = ArrayRecordWriter("a.array_record-00000-of-00001", "group_size:1")
    for text in DOCUMENTS:
        writer.write(pack(text))
    writer.close()
    assert stream("a.array_record-*") == byte_stream(*DOCUMENTS)


OWN = """
import grain
from tests.corpus.samples import DOCUMENTS

listed = [{"text": text} for text in DOCUMENTS]
mapped = grain.MapDataset.source([*DOCUMENTS, ""]).filter(bool)
endless = mapped.repeat()
once = iter(DOCUMENTS)

def generated():
    yield from DOCUMENTS

def read(path):
    with open(path, newline="") as file:
        return [{"body": text} for text in file.read().split("|")]
"""


def test_a_reader_or_a_source_of_ones_own_plugs_in(stream, small_pieces, monkeypatch):
    monkeypatch.syspath_prepend(Path(write("own_records.py", OWN)).absolute().parent)
    own_format = {"path": write("a.bars", "|".join(DOCUMENTS)), "format": "own_records:read", "field": "body"}
    for source in ("own_records:listed", "own_records:mapped", "own_records:generated", own_format):
        assert stream(source) == byte_stream(*DOCUMENTS)
    sys.modules["own_records"].listed[0] = "changed"
    assert stream("own_records:listed") == byte_stream("changed", *DOCUMENTS[1:])
    for name, message in (("endless", "has no end"), ("once", "Name a Grain source")):
        with pytest.raises(InputError, match=message):
            stream(f"own_records:{name}")


def test_the_same_records_give_the_same_packed_rows_in_any_format_and_division(data, small_pieces):
    def rows(path):
        source = {"path": path, "columns": {"prompt": "question", "completion": "answer"}}
        config = RunConfig(data=data(train=source, seq_len=200), task={"name": "sft"})
        (tokens,) = open_corpus(config).train.values()
        return tokens.read(0, len(tokens)).tolist()

    records = [{"question": f"{n}?", "answer": text} for n, text in enumerate(DOCUMENTS)]
    for n, record in enumerate(records):
        write(f"each/{n:02}.json", json.dumps(record, indent=1))
    expected = rows(write("a.json", json.dumps(records)))
    assert sum(cell % 4 == 3 for cell in expected) == len(byte_stream(*DOCUMENTS))
    assert len(expected) < 1.3 * sum(map(bool, expected))
    others = {
        "a.jsonl": lines(records),
        "a.pq": samples.parquet(records),
        "a.csv": table([records[0], *map(dict.values, records)], ";"),
    }
    for path in ("each", *itertools.starmap(write, others.items())):
        assert rows(path) == expected


BAD_FILES = {
    "broken.jsonl": (LINES + b'\n{"text": "a\n' + LINES + b"{", "line 62: broken JSON"),
    "broken.jsonl.gz": (gzip.compress(LINES + b"{"), "line 61: broken JSON"),
    "nested.jsonl": (b"[" * 100_000, "line 1: broken JSON"),
    "surrogate.jsonl": (rb'{"text": "\ud800"}', "line 1: field 'text' is not Unicode"),
    "numbers.json": (b'[{"text": "a"}, 5]', "record 2: not a JSON object"),
    "cut.json": (b'[\n{"text": "a"},\n{"te', "line 3: broken JSON"),
    "ragged.csv": (
        b'id,text\n1,"a\nb"\n2,one, two\n',
        "line 4: 3 cells under a header of 2, read with commas",
    ),
    "short.csv": (b"id,text\n1,a\nb\n", "line 3: 1 cells"),
    "quote.csv": (b'id,text\n1,"Go," she said\n', "line 2: a quote is not closed"),
    "kinds.csv": (b"content,kind\none,text\ntwo,image\n", "no field 'text' .present: 'content', 'kind'"),
    "elided.csv": (b"input_ids\n[1 2 ... 8 9]\n", "line 2: .*other things than token ids"),
    "ambiguous.csv": (b"text,a;b;text\n1,2;3;4\n", "with semicolons or with commas"),
    "twice.csv": (b"text,text\na,b\n", "two columns are named 'text'"),
    "headless.csv": (b"1;one\n2;two\n", "no field 'text' .present: '1', 'one'"),
    "latin.csv": (b"id,text\n1,caf\xe9\n", "line 2: byte 0xE9 is not UTF-8"),
    "pointer.jsonl": (b"version https://git-lfs.github.com/spec/v1\noid sha256:12\n", "Git LFS"),
    "a.tar.gz": (tar("a.txt", b"text"), "a tar archive"),
    "train.bin": (bytes([72, 0, 105, 0]), "binary.*`format` to uint16"),
    "high.bin": (bytes([200, 9, 201, 9]), "binary.*`format` to uint16"),
    "empty.jsonl.gz": (b"", "is empty"),
    "empty.parquet": (b"", "is empty"),
    "cut.arrow": (arrow(RECORDS)[:-99], "cannot be read"),
    "noise.array_record": (b"\0" * 99, "cannot be read"),
    "large-ids.jsonl": (b'{"input_ids": [1, 300]}', "the id 300, but data.tokenizer has 256"),
    "labels.jsonl": (b'{"input_ids": [1, -100]}', "line 1: .*other things than token ids"),
    "missing.jsonl": (LINES + b'{"id": 1, "body": "a"}', "line 61: no field 'text' .present: 'id', 'body'"),
    "null.jsonl": (b'{"text": null}', "line 1: field 'text' holds null"),
    "list.jsonl": (b'{"text": ["a"]}', r"line 1: field 'text' holds \['a'\]"),
    "latin.jsonl": (LINES + b'{"text": "caf\xe9"}', "line 61: byte 0xE9 is not UTF-8"),
    "latin.txt": (b"line\n" * 300 + b"caf\xe9\n", "line 301: byte 0xE9 is not UTF-8"),
    "unmarked-utf16.txt": ("text".encode("utf-16-le"), "binary, not text"),
    "other.jsonl.xz": (lzma.compress(LINES), "Only .gz, .zst and .bz2 are unpacked"),
    "cut.jsonl.gz": (gzip.compress(LINES)[:-4], "Truncated"),
    "cut.jsonl.zst": (zstandard.compress(LINES)[:-4], "Truncated"),
    "cut.txt.zst": (zstandard.compress(LINES) + zstandard.compress(LINES)[:-4], "Truncated"),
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
