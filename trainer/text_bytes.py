"""How many bytes of UTF-8 each token stands for, which makes losses comparable across tokenizers."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from ..corpus import Tokenizer

type Json = dict[str, Any]

_DROPS_SPACES = {"Whitespace", "WhitespaceSplit", "BertPreTokenizer"}
_ONE_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


@dataclass(frozen=True)
class TextBytes:
    """Tables by id. Their last entry serves the ids that a model has beyond its tokenizer's."""

    sizes: Int[np.ndarray, " vocab"]
    spaced: Bool[np.ndarray, " vocab"]
    """It begins with a space."""
    opens: Bool[np.ndarray, " vocab"]
    """After it the tokenizer puts a space that the text doesn't have."""

    def of(
        self, targets: Int[np.ndarray, "batch length"], previous: Int[np.ndarray, "batch length"]
    ) -> Int[np.ndarray, "batch length"]:
        added = self.opens.take(previous, mode="clip") & self.spaced.take(targets, mode="clip")
        return self.sizes.take(targets, mode="clip") - added


@functools.lru_cache(maxsize=1)
def text_bytes(tokenizer: Tokenizer) -> TextBytes | None:
    """None if the tokens don't say where the text had spaces."""
    spelling = _Spelling(tokenizer.spec)
    if spelling.loses_spaces:
        return None
    added = {token["id"]: token["content"] for token in tokenizer.spec.get("added_tokens") or ()}
    texts = [b""] * (tokenizer.vocab_size + 1)
    for token, id_ in tokenizer.vocab.items():
        if token == spelling.unknown:
            texts[id_] = spelling.text_of("x")  # It hides one character at least.
        elif id_ not in tokenizer.special_ids:
            texts[id_] = added[id_].encode() if id_ in added else spelling.text_of(token)
    opening = {"never": [], "first": tokenizer.start_ids[-1:], "always": [*tokenizer.special_ids]}
    sizes = np.array([len(text) for text in texts])
    opens = np.isin(np.arange(len(texts)), opening[spelling.prepends]) & (sizes == 0)
    return TextBytes(sizes, np.array([text.startswith(b" ") for text in texts]), opens)


class _Spelling:
    """How a `tokenizer.json` writes text in its vocabulary."""

    def __init__(self, spec: Json) -> None:
        model, stages = spec["model"], [*_stages([spec.get("normalizer"), spec.get("pre_tokenizer")])]
        kinds = {stage["type"]: stage for stage in stages}
        self._byte_level, self._byte_fallback = "ByteLevel" in kinds, model.get("byte_fallback")
        self._prefix, self._suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        replaced = (stage["content"] for stage in stages if _replaces_spaces(stage))
        self._space = kinds.get("Metaspace", {}).get("replacement") or next(replaced, None)
        dropped = bool(kinds.keys() & _DROPS_SPACES) and not (self._space or self._suffix)
        self._by_words = dropped and bool(self._prefix or model.get("type") == "WordLevel")
        self._splits_words = bool(kinds.keys() & {"Whitespace", "BertPreTokenizer", "Punctuation"})
        self.loses_spaces = dropped and not self._by_words
        unknown_id = model.get("unk_id")  # Unigram's way to name it.
        self.unknown = model.get("unk_token") if unknown_id is None else model["vocab"][unknown_id][0]
        stated = kinds.get("Metaspace") or kinds.get("ByteLevel") or {}
        scheme = stated.get("prepend_scheme") or ("always" if stated.get("add_prefix_space") else "never")
        self.prepends: str = "always" if self._by_words or "Prepend" in kinds else scheme

    def text_of(self, token: str) -> bytes:
        """Right in its length and its leading space, which is all that is asked of it."""
        if self._byte_fallback and _ONE_BYTE.fullmatch(token):
            return bytes.fromhex(token[3:5])
        if self._prefix and token.startswith(self._prefix) and token != self._prefix:
            token = token.removeprefix(self._prefix)
        elif self._suffix and token.endswith(self._suffix):
            token = token.removesuffix(self._suffix) + " "
        elif self._by_words and not (self._splits_words and _needs_no_space(token)):
            token = " " + token
        if self._byte_level:  # A character for each byte.
            return token.replace("Ġ", " ").encode("ascii", "replace")
        return (token.replace(self._space, " ") if self._space else token).encode()


def _stages(value: Any) -> Iterator[Json]:
    """However deep in sequences they lie."""
    if isinstance(value, dict) and "type" in value:
        yield value
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _stages(each)


def _replaces_spaces(stage: Json) -> bool:
    return stage["type"] == "Replace" and stage["pattern"] == {"String": " "}


def _needs_no_space(token: str) -> bool:
    """Punctuation and wide characters, as of Chinese, are split off whether or not a space came before."""
    return any(not char.isalnum() or unicodedata.east_asian_width(char) == "W" for char in token[:1])
