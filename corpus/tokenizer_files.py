"""Loads a tokenizer from a file, a folder or the Hugging Face Hub, and finds its end token."""

import contextlib
import json
import os
import re

from ..configs.errors import InputError
from ..configs.paths import Path, as_path
from .tokenizer import END, ByteTokenizer, CharTokenizer, HuggingFaceTokenizer, Json, Tokenizer, compile_spec

_SIDE_FILES = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja")
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_WELL_KNOWN_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "<|eos|>", "[EOS]", "[SEP]")


def find_tokenizer(name: str, eos_token: str | None) -> Tokenizer:
    path = as_path(name)
    if path.exists():
        return _load(path / "tokenizer.json" if path.is_dir() else path, eos_token)
    if name.endswith(".json") or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"data.tokenizer: {path} does not exist. Name a tokenizer.json or its folder.")
    return _load(_download(name), eos_token)


def load_saved_tokenizer(folder: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote, or that a Hugging Face model's folder holds."""
    return _load(as_path(folder) / "tokenizer.json", None)


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        file = hf_hub_download(name, "tokenizer.json")
        for side_file in _SIDE_FILES:  # They land beside the first, and each of them is optional.
            with contextlib.suppress(errors.EntryNotFoundError):
                hf_hub_download(name, side_file)
        return as_path(file)
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on huggingface.co and set HF_TOKEN"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is not `bytes`, `chars`, a path or a Hugging Face model. Check the name, or set HF_TOKEN"
    except errors.RemoteEntryNotFoundError:
        problem = "has no tokenizer.json. Save one with Transformers and name that file"
    except OSError as error:
        problem = f"is not a path, and downloading it failed ({type(error).__name__}). Check name and network"
    raise InputError(f"data.tokenizer: {name} {problem}.")


def _load(file: Path, eos_token: str | None) -> Tokenizer:
    spec = _read_json(file)
    try:
        if not eos_token and (built_in := _built_in(spec)):
            return built_in
        # Stored truncation would drop most of each document, and dropout would make the ids random.
        spec |= {"truncation": None, "padding": None}
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        engine = compile_spec(spec)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{file} is not a tokenizer.json ({error!r:.200}). Check data.tokenizer.") from None

    vocab: dict[str, int] = engine.get_vocab()
    if eos_token and eos_token not in vocab:
        raise InputError(f"data.eos_token: {eos_token!r} is not in {file}. Name one of its tokens.")
    settings = _settings(file.parent, vocab)
    end = next((t for t in (eos_token, settings.get("eos_token"), *_WELL_KNOWN_ENDS) if t in vocab), None)
    if end is None:
        spec = _with_end_token(spec, max(vocab.values(), default=-1) + 1, file)
        engine = compile_spec(spec)
    tokenizer = HuggingFaceTokenizer(spec, settings | {"eos_token": end or END}, engine)
    tokenizer.eos_appended = end is None
    return tokenizer


def _built_in(spec: Json) -> Tokenizer | None:
    """Recognises a saved `bytes` or `chars`, which then keeps its fast path."""
    if spec["model"].get("merges") != []:
        return None
    characters = "".join(token for token in spec["model"]["vocab"] if len(token) == 1)
    return next((known for known in (ByteTokenizer(), CharTokenizer(characters)) if known.spec == spec), None)


def _settings(folder: Path, vocab: dict[str, int]) -> Json:
    """What the files beside a tokenizer.json say about its special tokens and its chat template."""
    *json_files, template = (folder / name for name in _SIDE_FILES)
    config, token_map, model = (_read_json(file) if file.exists() else {} for file in json_files)
    settings: Json = {}
    end_ids = model.get("eos_token_id")
    end_id = end_ids[0] if isinstance(end_ids, list) and end_ids else end_ids
    by_id = {"eos_token": next((token for token, id_ in vocab.items() if id_ == end_id), None)}
    for stated in (by_id, token_map, config):  # Later ones win.
        for role in _ROLES:
            token = stated.get(role)
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str) and token in vocab:
                settings[role] = token
    if chat_template := template.read_text() if template.exists() else config.get("chat_template"):
        settings["chat_template"] = chat_template
    return settings


def _with_end_token(spec: Json, eos_id: int, file: Path) -> Json:
    """Gives a tokenizer an end token, unless one of its own special tokens might be meant as that."""
    added = spec.get("added_tokens") or []
    special = [token["content"] for token in added if token["special"]]
    if candidates := [token for token in special if not re.search("unk|pad|mask", token, re.I)]:
        raise InputError(
            f"{file} doesn't say which token ends a document. "
            f"Set data.eos_token, for instance to one of {', '.join(candidates[:8])}."
        )
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return spec | {"added_tokens": [*added, {"id": eos_id, "content": END, "special": True, **flags}]}


def _read_json(file: Path) -> Json:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{file}: cannot be read as JSON ({error}). Check data.tokenizer.") from None
    if not isinstance(content, dict):
        raise InputError(f"{file}: holds no JSON object. Check data.tokenizer.")
    return content
