"""Inputs for the corpus tests, and what they should become."""

import csv
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import tokenizers

from meshrun.configs import RunConfig

DOCUMENTS = [f"Record {i}: café, 日本語 and 😀.\n" + "more words " * (i % 7) for i in range(60)]


def byte_stream(*documents):
    return list(b"".join(document.encode() + b"\xff" for document in documents))


def jsonl(documents, field="text"):
    return "".join(json.dumps({field: text}, ensure_ascii=False) + "\n" for text in documents).encode()


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def word_tokenizer(words, special=(), name="words/tokenizer.json", **parts):
    """Writes a word-level tokenizer.json in which the first word stands for unknown ones."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": words.index(word), "content": word, "special": True, **flags} for word in special
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(words)}, "unk_token": words[0]},
    }
    return write(name, json.dumps(spec | parts))


def library_tokenizer(file):
    loaded = tokenizers.Tokenizer.from_file(str(file))
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def run_on(data, vocab_size=None):
    return RunConfig(data=data, model={"vocab_size": vocab_size})


def table(rows, delimiter=",", **options):
    csv.writer(text := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return text.getvalue().encode()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer := io.BytesIO(), row_group_size=7)
    return buffer.getvalue()


def arrow(records, new=pyarrow.ipc.new_stream):
    columns = pyarrow.Table.from_pylist(records)
    with new(buffer := io.BytesIO(), columns.schema) as writer:
        writer.write_table(columns, max_chunksize=7)
    return buffer.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
