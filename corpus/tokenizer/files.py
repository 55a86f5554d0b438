"""Loads a tokenizer from a file, a folder or the Hugging Face Hub, and finds its end token."""

import os
import re

from ...common.errors import InputError
from ...common.paths import Path, as_path
from ...common.run_files import is_run_folder
from ...common.storage import children
from ...configs.data import DataConfig
from ...configs.hub.files import fetch, fetch_tokenizer, is_hub_name, listed, read_json, read_text
from . import (
    END,
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    Json,
    Tokenizer,
    added_token,
    compile_spec,
)
from .classes import CONVERT, KEY, auto_tokenizer, content_of

_SIDE_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "generation_config.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
)
_NAMED_TEMPLATES = "additional_chat_templates"
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_WELL_KNOWN_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "<|eos|>", "[EOS]", "[SEP]")


def find_tokenizer(name: str, eos_token: str | None) -> Tokenizer:
    """A model's folder or name is read as Transformers reads it. A file, or a run's, is taken at its word."""
    file = _main_file(name)
    return _load(file, eos_token, as_written=file == as_path(name) or is_run_folder(file.parent))


def load_saved_tokenizer(folder: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` wrote."""
    return _load(as_path(folder) / "tokenizer.json", None, as_written=True)


def is_as_written(saved: Tokenizer, data: DataConfig) -> bool:
    """Whether this is the tokenizer.json of `data.tokenizer` taken at its word, as the first release took it."""
    if data.tokenizer in ("bytes", "chars"):
        return False
    file = _main_file(data.tokenizer)
    return file.name == "tokenizer.json" and _load(file, data.eos_token, as_written=True) == saved


def _main_file(name: str) -> Path:
    if not is_hub_name(name) and not (path := as_path(name)).is_dir():
        if not path.exists():
            raise InputError(f"data.tokenizer: {path} does not exist. Name a tokenizer.json or its folder.")
        return path
    if not (file := fetch_tokenizer(name, key=KEY)):
        fetch(name, ["tokenizer.json"], key=KEY)  # The Hub's own refusal says more.
        raise InputError(
            f"data.tokenizer: {name} has no tokenizer.json, vocab.json with merges.txt, or vocab.txt. "
            f"For a tokenizer.model or tiktoken.model, write a tokenizer.json with {CONVERT}."
        )
    if is_hub_name(name):
        fetch(name, [file.name, *listed(name, _NAMED_TEMPLATES, ".jinja")], _SIDE_FILES, key=KEY)
    return file


def _load(file: Path, eos_token: str | None, as_written: bool) -> Tokenizer:
    spec, defaults, stated = None, {}, {}
    if (as_written or file.name == "tokenizer.json") and not (spec := read_json(file, KEY)):
        raise InputError(f"{file} is missing or empty. Check data.tokenizer.")
    try:
        if spec and (built_in := _built_in(spec)):
            if not eos_token:
                built_in.settings |= _settings(file.parent, {}, {}, {})
                return built_in
        elif not as_written:
            spec, defaults, stated = auto_tokenizer(file, spec)
        assert spec
        # Stored truncation would drop most of each document, and dropout would make the ids random.
        spec |= {"truncation": None, "padding": None}
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        engine = compile_spec(spec)
    except InputError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        what = "is not a tokenizer.json" if as_written else "and the files beside it make no tokenizer"
        raise InputError(f"{file} {what} ({error!r:.200}). Check data.tokenizer.") from None

    vocab: dict[str, int] = engine.get_vocab()
    if eos_token and eos_token not in vocab:
        raise InputError(f"data.eos_token: {eos_token!r} is not in {file}. Name one of its tokens.")
    settings = _settings(file.parent, vocab, defaults, stated)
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


def _settings(folder: Path, vocab: dict[str, int], defaults: Json, stated: Json) -> Json:
    """What the files beside a tokenizer.json say about its special tokens and its chat template."""
    config, token_map, model, generation = (read_json(folder / name, KEY) for name in _SIDE_FILES[:4])
    settings: Json = {}
    end_ids = model.get("eos_token_id")
    end_id = end_ids[0] if isinstance(end_ids, list) and end_ids else end_ids
    by_id = {"eos_token": next((token for token, id_ in vocab.items() if id_ == end_id), None)}
    berts = {role: f"[{role.removesuffix('_token').upper()}]" for role in _ROLES}
    for roles in (berts, defaults, by_id, token_map, config, stated):  # Later ones win.
        for role in _ROLES:
            if (token := content_of(roles.get(role))) in vocab:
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
        return {name: read_text(file, KEY) for name, file in files.items()}
    stated = config.get("chat_template") or read_json(folder / "chat_template.json", KEY).get("chat_template")
    if isinstance(stated, list) and all(isinstance(each, dict) for each in stated):
        stated = {each.get("name"): each.get("template") for each in stated}
    named: Json = stated if isinstance(stated, dict) else {"default": stated or ""}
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
    return spec | {"added_tokens": [*added, added_token(eos_id, END)]}
