"""Text to ids and back. Every tokenizer, the built-in ones too, is defined by a `tokenizer.json`."""

import itertools
import json
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from ...common.errors import InputError
from ...common.paths import as_path
from ...common.storage import make_folder, write_atomically, write_json
from ..formats.text import Passage
from ..tokens import Ids, digest_of

END = "<|endoftext|>"
UNKNOWN = "<|unk|>"

type Json = dict[str, Any]


class Tokenizer(ABC):
    """`spec` is the content of `tokenizer.json`, and `settings` that of `tokenizer_config.json`.

    `settings["chat_template"]` is the default template, and `settings["chat_templates"]` has any others by name.
    """

    def __init__(self, spec: Json, settings: Json, vocab_size: int, eos_id: int) -> None:
        self.spec, self.settings, self.vocab_size, self.eos_id = spec, settings, vocab_size, eos_id
        self.start_ids: list[int] = []
        self.eos_appended = False

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.spec, self.eos_id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def encode(self, text: str) -> Ids:
        """A prompt: one start token if the tokenizer has the habit, and no end token."""
        (ids,) = self._encode([Passage(text)])
        return ids if self._has_start(ids) else np.concatenate([self.start_ids, ids], dtype=np.int32)

    def encode_chat(self, texts: Sequence[str]) -> list[Ids]:
        """A template writes its own special tokens, so none is added."""
        end = self.settings["eos_token"]
        if not self.settings.get("split_special_tokens"):
            return self._encode([*map(Passage, texts)])
        turns = (self._encode([*map(Passage, text.split(end))]) for text in texts)
        return [np.concatenate([np.append(ids, [self.eos_id]) for ids in each])[:-1] for each in turns]

    @cached_property
    def special_ids(self) -> set[int]:
        return {
            self.eos_id,
            *(token["id"] for token in self.spec.get("added_tokens") or () if token["special"]),
        }

    def token(self, id_: int) -> str:
        return next(token for token, number in self.vocab.items() if number == id_)

    def id_of(self, role: str) -> int | None:
        """Of `pad_token`, `mask_token` and the like."""
        return self.vocab.get(self.settings.get(role, ""))

    @cached_property
    def vocab(self) -> dict[str, int]:
        return compile_spec(self.spec).get_vocab()

    def encode_documents(self, passages: Sequence[Passage]) -> Ids:
        """Documents end to end, each begun like a prompt and followed by exactly one end token."""
        # Where one token serves as both, the end of a document is already the start of the next.
        start = np.array([id_ for id_ in self.start_ids if id_ != self.eos_id], np.int32)
        end = np.array([self.eos_id], np.int32)
        parts = [end[:0]]
        for passage, ids in zip(passages, self._encode(passages), strict=True):
            if passage.first and passage.last and not len(ids):
                continue
            if passage.first and not self._has_start(ids):
                parts.append(start)
            parts.append(ids)
            if passage.last and not (len(ids) and ids[-1] == self.eos_id):
                parts.append(end)
        return np.concatenate(parts)

    def decode(self, ids: Iterable[int]) -> str:
        """Leaves out ids beyond the vocabulary, which a model with spare rows can emit."""
        return self._decode([id_ for id_ in map(int, ids) if 0 <= id_ < self.vocab_size])

    def save(self, folder: str | os.PathLike[str]) -> None:
        settings = self.settings | {
            # A model's own class may rebuild the pipeline; this one takes tokenizer.json at its word.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
        }
        if others := settings.pop("chat_templates", None):
            named = {"default": settings.get("chat_template")} | others
            settings["chat_template"] = [{"name": k, "template": v} for k, v in named.items() if v]
        folder = as_path(folder)
        make_folder(folder)
        write_atomically(folder / "tokenizer.json", [json.dumps(self.spec, ensure_ascii=False).encode()])
        write_json(folder / "tokenizer_config.json", settings)

    def _has_start(self, ids: Ids) -> bool:
        return not self.start_ids or ids[: len(self.start_ids)].tolist() == self.start_ids

    @abstractmethod
    def _encode(self, passages: Sequence[Passage]) -> list[Ids]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...


class ByteTokenizer(Tokenizer):
    """An id is a byte of UTF-8. 0xFF, which UTF-8 never uses, ends a document."""

    def __init__(self) -> None:
        vocab = [f"<0x{byte:02X}>" for byte in range(256)]
        decoder = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
        spec = _lookup_spec(vocab, decoder, byte_fallback=True)
        settings = {"eos_token": vocab[255], "mask_token": vocab[254], "split_special_tokens": True}
        super().__init__(spec, settings, 256, eos_id=255)

    def _encode(self, passages: Sequence[Passage]) -> list[Ids]:
        return [np.frombuffer(passage.text.encode(), np.uint8).astype(np.int32) for passage in passages]

    def _decode(self, ids: list[int]) -> str:
        return bytes(ids).replace(b"\xff", END.encode()).decode(errors="replace")


class CharTokenizer(Tokenizer):
    """The given characters in order, then an end token and one for every other character."""

    def __init__(self, characters: str) -> None:
        self._vocab = [*characters, END, UNKNOWN]
        self._id_of = np.full(sys.maxunicode + 1, len(characters) + 1, np.int32)
        self._id_of[code_points(characters)] = np.arange(len(characters))
        spec = _lookup_spec(self._vocab, {"type": "Fuse"}, unk_token=UNKNOWN)
        settings = {
            "eos_token": END,
            "unk_token": UNKNOWN,
            "mask_token": UNKNOWN,
            "split_special_tokens": True,
        }
        super().__init__(spec, settings, len(self._vocab), eos_id=len(characters))

    def _encode(self, passages: Sequence[Passage]) -> list[Ids]:
        return [self._id_of.take(code_points(passage.text)) for passage in passages]

    def _decode(self, ids: list[int]) -> str:
        return "".join(self._vocab[id_] for id_ in ids)


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, spec: Json, settings: Json, engine: Any) -> None:
        self._engine = engine
        self.vocab = vocab = engine.get_vocab()
        super().__init__(spec, settings, max(vocab.values()) + 1, vocab[settings["eos_token"]])
        if engine.encode("").ids:  # The post-processor adds tokens: keep those that it puts in front.
            plain, dressed = self._run(["a"])[0].tolist(), engine.encode("a").ids
            self.start_ids = dressed[: dressed.index(plain[0])] if plain else []

    def _encode(self, passages: Sequence[Passage]) -> list[Ids]:
        # SentencePiece-style tokenizers put a space before a text. A throwaway word takes that space, so that
        # a passage from the middle of a document gets the ids it would have had there.
        leads = [self._word if not p.first and p.text[:1].isspace() else "" for p in passages]
        parts = self._run([lead + p.text for lead, p in zip(leads, passages, strict=True)])
        for n in itertools.compress(itertools.count(), leads):
            word = self._run([self._word])[0]
            # If the word has merged with what follows, it cannot be taken off again.
            apart = np.array_equal(parts[n][: len(word)], word)
            parts[n] = parts[n][len(word) :] if apart else self._run([passages[n].text])[0]
        return parts

    @cached_property
    def _word(self) -> str:
        """A word that the tokenizer knows, or failing that an unknown one."""
        return next((token for token in sorted(self.vocab) if token.isalpha()), "a")

    def _run(self, texts: list[str]) -> list[Ids]:
        # Before version 1.0, `encode_batch` also works out offsets.
        encode = getattr(self._engine, "encode_batch_fast", self._engine.encode_batch)
        try:
            encodings = encode(texts, add_special_tokens=False)
        except Exception as error:  # The library raises nothing narrower.
            raise InputError(f"data.tokenizer cannot encode this text ({error}). Use another.") from None
        if hasattr(tokenizers.Encoding, "ids_dlpack"):  # A list of ids takes longer to make than the ids did.
            return [np.from_dlpack(each.ids_dlpack).astype(np.int32) for each in encodings]
        return [np.array(each.ids, np.int32) for each in encodings]

    def _decode(self, ids: list[int]) -> str:
        return self._engine.decode(ids, skip_special_tokens=False)


def compile_spec(spec: Json) -> Any:
    """The library's encoder. From version 1.0 on, a loaded tokenizer has to be compiled into one."""
    loaded = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def code_points(text: str) -> Ids:
    return np.frombuffer(text.encode("utf-32-le"), "<i4")


def bare_spec(model: Json, decoder: Json) -> Json:
    """Spelt out, as the library's own output varies by version."""
    unused = dict.fromkeys(["truncation", "padding", "normalizer", "pre_tokenizer", "post_processor"])
    return {"version": "1.0", **unused, "added_tokens": [], "decoder": decoder, "model": model}


def added_token(id_: int, content: str, special: bool = True) -> Json:
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip"], False) | {"normalized": not special}
    return {"id": id_, "content": content, "special": special, **flags}


def _lookup_spec(vocab: list[str], decoder: Json, **options: Any) -> Json:
    """BPE without merges is a plain table."""
    ids = {token: id_ for id_, token in enumerate(vocab)}
    return bare_spec({"type": "BPE", **options, "vocab": ids, "merges": []}, decoder)
