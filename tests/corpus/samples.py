"""Inputs for the corpus tests, and what they should become."""

import json
from pathlib import Path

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
