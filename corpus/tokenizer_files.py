"""Loads a tokenizer from a file, a folder or the Hugging Face Hub, and finds its end token."""

import os
import re

from ..common.errors import InputError
from ..common.paths import Path, as_path
from ..common.storage import children
from ..configs.hub.files import fetch, is_hub_name, listed, read_json, read_text
from .tokenizer import END, ByteTokenizer, CharTokenizer, HuggingFaceTokenizer, Json, Tokenizer, compile_spec

_SIDE_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
    "chat_template.json",
    "chat_template.jinja",
)
_NAMED_TEMPLATES = "additional_chat_templates"
_KEY = "data.tokenizer"
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_WELL_KNOWN_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "<|eos|>", "[EOS]", "[SEP]")


def find_tokenizer(name: str, eos_token: str | None) -> Tokenizer:
    if is_hub_name(name):
        folder = fetch(name, ["tokenizer.json"], _SIDE_FILES, key=_KEY)
        fetch(name, ["tokenizer.json", *listed(name, _NAMED_TEMPLATES, ".jinja")], key=_KEY)
        return _load(folder / "tokenizer.json", eos_token)
    if not (path := as_path(name)).exists():
        raise InputError(f"data.tokenizer: {path} does not exist. Name a tokenizer.json or its folder.")
    return _load(path / "tokenizer.json" if path.is_dir() else path, eos_token)


def load_saved_tokenizer(folder: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote, or that a Hugging Face model's folder holds."""
    return _load(as_path(folder) / "tokenizer.json", None)


def _load(file: Path, eos_token: str | None) -> Tokenizer:
    if not (spec := read_json(file, _KEY)):
        raise InputError(f"{file} is missing or empty. Check data.tokenizer.")
    try:
        if not eos_token and (built_in := _built_in(spec)):
            built_in.settings |= _settings(file.parent, {})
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
    config, token_map, model, generation = (read_json(folder / name, _KEY) for name in _SIDE_FILES[:4])
    settings: Json = {}
    end_ids = model.get("eos_token_id")
    end_id = end_ids[0] if isinstance(end_ids, list) and end_ids else end_ids
    by_id = {"eos_token": next((token for token, id_ in vocab.items() if id_ == end_id), None)}
    berts = {role: f"[{role.removesuffix('_token').upper()}]" for role in _ROLES}
    for stated in (berts, by_id, token_map, config):  # Later ones win.
        for role in _ROLES:
            token = stated.get(role)
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str) and token in vocab:
                settings[role] = token
    named = _chat_templates(folder, config)
    # A run folder has no generation_config.json, so its tokenizer carries that for the export.
    generation = config.get("generation") or ({"eos_token_id": end_ids} if end_ids else {}) | generation
    more = {"chat_template": named.pop("default", None), "chat_templates": named, "generation": generation}
    return settings | {key: value for key, value in more.items() if value}


def _chat_templates(folder: Path, config: Json) -> dict[str, str]:
    """By name. As in Transformers, Jinja files replace all that the JSON files hold."""
    files = {file.stem: file for file in children(folder / _NAMED_TEMPLATES) if file.suffix == ".jinja"}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: read_text(file, _KEY) for name, file in files.items()}
    stated = config.get("chat_template") or read_json(folder / "chat_template.json", _KEY).get(
        "chat_template"
    )
    if isinstance(stated, list) and all(isinstance(each, dict) for each in stated):
        stated = {each.get("name"): each.get("template") for each in stated}
    named = stated if isinstance(stated, dict) else {"default": stated or ""}
    if not all(isinstance(text, str) for pair in named.items() for text in pair):
        raise InputError(
            f"{folder}: chat_template is neither text nor a list of {{name, template}}. Correct or remove it."
        )
    return named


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
