"""What a folder or a glob stands for. Whatever is left out is named."""

import io
import json
import os
import shutil
from pathlib import Path

import pytest

from meshrun.common.errors import InputError
from tests.corpus.samples import arrow, byte_stream, jsonl, write


def test_folders_and_globs_are_read_in_sorted_order(stream, notes, monkeypatch):
    for name in ["d/b.txt", "d/a/z.txt", "d/c.md", "d/.hidden.txt", "d/.git/x.txt", "odd [1]/a.txt"]:
        write(name, name)
    write("d/empty.txt", "")
    assert "d: Left out (hidden): .git, .hidden.txt." in notes("d")
    assert stream("d") == stream("d/**") == byte_stream("d/a/z.txt", "d/b.txt", "d/c.md")
    assert stream("d/**/*.txt") == byte_stream("d/a/z.txt", "d/b.txt")
    assert stream("d/*.txt") == stream("[d]/b.*") == byte_stream("d/b.txt")
    assert stream("d/.git") == byte_stream("d/.git/x.txt")
    assert stream("odd [1]") == byte_stream("odd [1]/a.txt")
    monkeypatch.chdir("odd [1]")
    assert stream("*.txt") == byte_stream("odd [1]/a.txt")


@pytest.mark.parametrize("shard", ["a.jsonl", "part-00000", "xaa"])
@pytest.mark.parametrize(
    "stray",
    [
        "a.jsonl.bak",
        "b.jsonl.part",
        "SHA256SUMS",
        "download.sh",
        "a.jsonl:Zone.Identifier",
        "README.md",
        "_SUCCESS",
        "_temporary/0/part-00000",
        "dataset_info.json",
    ],
)
def test_a_stray_beside_shards_is_left_out_and_named(shard, stray, stream, notes):
    write(f"d/{shard}", jsonl(["record"]))
    write(f"d/{stray}", jsonl(["stray"]))
    said = notes("d")
    assert ("Read 1 jsonl file." in said, f"): {stray.split('/')[0]}." in said) == (True, True)
    assert stream("d") == byte_stream("record")
    assert stream(f"d/{stray}") == byte_stream("stray")


def test_texts_are_read_beside_shards_and_named(stream, notes):
    write("d/README.md", "about")
    write("d/a.txt", "text")
    assert stream("d") == byte_stream("about", "text")
    write("d/b.jsonl", jsonl(["record"]))
    said = notes("d")
    assert ("Read 1 jsonl file, 1 text file." in said, "unlike the other files: a.txt." in said) == (
        True,
        True,
    )
    assert stream("d") == byte_stream("text", "record")


def test_one_table_among_code_does_not_hide_the_code(stream):
    for name in ["d/package.json", *(f"d/{n:02}.js" for n in range(11))]:
        write(name, "{}")
    with pytest.raises(InputError, match=r"11 files of no known format.*`format` to text"):
        stream("d")
    assert stream({"path": "d", "format": "text"}) == byte_stream(*["{}"] * 12)


def test_a_link_is_followed_once_and_a_copy_is_named(stream, notes):
    write("d/v2/a.jsonl", jsonl(["one"]))
    for link, target in (("d/latest", "v2"), ("d/v2/loop", ".."), ("d/b.jsonl", "v2/a.jsonl")):
        Path(link).symlink_to(target)
    for pattern in ("d", "d/**/*.jsonl"):
        assert stream(pattern) == byte_stream("one")
        assert all(name in notes(pattern) for name in ("latest", "loop", "b.jsonl"))
    shutil.copy("d/v2/a.jsonl", "d/v2/copy.jsonl")
    assert f"copy.jsonl of {Path('d/v2/a.jsonl').absolute()}" in notes("d")


def test_a_saved_data_set_is_read_one_split_at_a_time(stream, notes):
    for split in ("train", "test"):
        for name in ("state.json", "dataset_info.json"):
            write(f"d/{split}/{name}", json.dumps({"_split": split}, indent=2))
        write(f"d/{split}/data-00000-of-00001.arrow", arrow([{"text": split}]))
        write(f"d/{split}/cache-0123abcd.arrow", arrow([{"text": "mapped"}]))
    assert stream("d/train") == byte_stream("train")
    assert "several splits (test, train)" in notes("d")
    write("d/dataset_dict.json", '{"splits": ["train", "test"]}')
    with pytest.raises(InputError, match=r"holds a data set's splits\. Name one, as in .*d/train"):
        stream("d")


def test_shards_of_an_earlier_save_and_empty_parts_are_left_out(stream, notes):
    write("d/state.json", json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    write("d/data-00000-of-00001.arrow", arrow([{"text": "new"}]))
    write("d/data-00000-of-00002.arrow", arrow([{"text": "old"}]))
    write("d/part-00000.json", "")
    assert stream("d") == byte_stream("new")
    assert all(name in notes("d") for name in ("data-00000-of-00002.arrow", "part-00000.json"))


def test_a_table_about_some_books_is_not_one_of_them(stream):
    write("d/a.txt", "book")
    write("d/metadata.csv", "title,year\nA,1900")
    assert stream("d") == byte_stream("book")


def test_a_cache_inside_the_source_is_not_data(stream):
    write("a.txt", "text")
    assert stream(".") == stream(".") == byte_stream("text")


@pytest.mark.parametrize("pattern", ["d", "d/**/*.txt", "d/*/*.txt"])
def test_a_broken_link_or_a_closed_folder_is_not_skipped(pattern, stream, monkeypatch):
    write("d/open/a.txt", "text")
    Path("d/open/b.txt").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"data\.train.*b\.txt"):
        stream(pattern)

    def scandir(path, allowed=os.scandir):  # Nothing is closed to root.
        if str(path).endswith("/open"):
            raise PermissionError(13, "Permission denied", path)
        return allowed(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(InputError, match=r"cannot list .*d/open: Permission denied"):
        stream(pattern)


def test_the_standard_library_comes_without_generated_files(stream):
    text = bytes(stream("python-stdlib"))
    assert b"\xff" + Path(io.__file__).read_bytes() + b"\xff" in text
    assert b"\nbuild_time_vars = {" not in text
    assert Path(json.__file__).read_bytes() not in text
