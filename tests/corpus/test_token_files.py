"""Text that is already tokenised."""

import io
import itertools
import os
import struct

import numpy as np
import pytest

from meshrun.common.errors import InputError
from meshrun.corpus import open_corpus, prepare
from meshrun.corpus.cache import in_place
from tests.corpus.samples import DOCUMENTS, byte_stream, jsonl, run_on, write

IDS = np.array(byte_stream(*DOCUMENTS))


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def megatron(documents, code=8, dtype="<u2"):
    """Each document is two sequences."""
    sequences = [np.array(part, dtype) for ids in documents for part in (ids[:5], ids[5:])]
    pointers = np.cumsum([0, *(each.nbytes for each in sequences[:-1])], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(documents) + 1)
    sizes, firsts = np.array([*map(len, sequences)], "<i4"), np.arange(0, len(sequences) + 1, 2, dtype="<i8")
    write("d/a.idx", header + sizes.tobytes() + pointers.tobytes() + firsts.tobytes())
    return write("d/a.bin", b"".join(each.tobytes() for each in sequences))


def halves(dtype):
    for name, part in zip("ab", np.array_split(IDS, 2), strict=True):
        write(f"d/{name}.bin", part.astype(dtype).tobytes())
    write("d/meta.pkl", b"\x80\x04")
    write("d/input.txt", "text")
    return {"path": "d", "format": dtype}


def headed():
    header = np.pad(np.array([20240520, 1, len(IDS)], "<i4"), (0, 253))
    return {"path": write("a.bin", header.tobytes() + IDS.astype("<u2").tobytes()), "format": "uint16"}


@pytest.mark.parametrize(
    "source",
    [
        lambda: halves("uint16"),
        lambda: halves("uint32"),
        headed,
        lambda: megatron([byte_stream(text) for text in DOCUMENTS]).removesuffix(".bin"),
        lambda: write("a.npy", npy(IDS)),
        lambda: write("a.npy", npy(IDS.astype(">u2").reshape(1, -1))),
        lambda: megatron([byte_stream(text) for text in DOCUMENTS]),
        lambda: os.path.dirname(megatron([byte_stream(text) for text in DOCUMENTS], 4, "<i4")),
    ],
)
def test_ids_are_read_in_place_as_the_text_would_be(source, data):
    config = run_on(data(train=source()))
    assert f"{len(IDS):,} tokens in place" in str(prepare(config))
    (tokens,) = open_corpus(config).train.values()
    assert not os.path.exists("cache")
    for start, stop in itertools.combinations([0, 7, len(IDS) // 2 + 9, len(IDS)], 2):
        np.testing.assert_array_equal(tokens.read(start, stop), IDS[start:stop])
    assert (
        tokens.digest
        == open_corpus(run_on(data(train=write("a.jsonl", jsonl(DOCUMENTS))))).train["a.jsonl"].digest
    )


def test_ids_that_lack_end_tokens_or_lie_beside_text_go_through_the_cache(stream, small_pieces):
    assert stream(megatron([[*text.encode()] for text in DOCUMENTS])) == IDS.tolist()
    write("e/a.npy", npy(IDS))
    write("e/b.jsonl", jsonl(["more"]))
    assert stream("e") == byte_stream(*DOCUMENTS, "more")


def test_ids_of_an_unnamed_tokenizer_need_a_vocabulary_and_end_no_document(data):
    source = write("a.npy", npy(np.array([1, 255, 900])))
    with pytest.raises(InputError, match=r"the id 900, but the model has 256 tokens\. Name the tokenizer"):
        open_corpus(run_on(data(train=source)))
    corpus = open_corpus(run_on(data(train=source), 1000))
    assert (corpus.tokenizer.eos_id, "no id ends a document" in corpus.notes[-1]) == (-1, True)
    with pytest.raises(InputError, match="Some sources hold token ids, and others text"):
        open_corpus(run_on(data(train=[source, write("a.txt", "text")]), 1000))


def test_an_id_that_the_sample_misses_is_refused_when_it_is_read(data, monkeypatch):
    for name, value in (("_CHECKED_WHOLE", 0), ("_SAMPLES", 2), ("_SAMPLE_TOKENS", 8)):
        monkeypatch.setattr(in_place, name, value)
    (tokens,) = open_corpus(run_on(data(train=write("a.npy", npy(np.insert(IDS, 99, 300)))))).train.values()
    with pytest.raises(InputError, match=r"a\.npy holds the id 300"):
        tokens.read(90, 110)


@pytest.mark.parametrize(
    ("name", "content", "stated", "message"),
    [
        ("a.bin", IDS.astype("<u4").tobytes(), "uint16", "`format` to uint32"),
        ("a.bin", IDS.astype("<u2").tobytes()[:400], "uint32", "holds the id .*check the source's `format`"),
        ("a.bin", b"\1\0\2", "uint16", "has 3 bytes"),
        ("a.bin", b"\1\0\2\0", "megatron", r"a\.idx is missing"),
        ("a.npy", npy(IDS)[:-8], None, "Copy it again"),
        ("a.npy", npy(IDS / 1), None, "holds float64"),
        ("a.npy", npy(-IDS), None, "holds the id"),
        ("a.npy", IDS.tobytes(), None, "no NumPy header"),
    ],
    ids=range(8),
)
def test_bad_files_of_ids_are_explained(name, content, stated, message, stream):
    with pytest.raises(InputError, match=message):
        stream({"path": write(name, content), "format": stated})
