"""What Transformers 5's `AutoTokenizer` makes of a folder, as the content of one `tokenizer.json`.

Its classes keep only the vocabulary of that file and build their own pipeline around it, and the files
beside it add tokens. A part that already agrees is left as it is, which keeps the fingerprint and the cache.
"""

from collections.abc import Iterator
from typing import Any

from ...common.errors import InputError
from ...common.paths import Path
from ...configs.hub.files import read_json, read_text
from . import END, Json, added_token, bare_spec

KEY = "data.tokenizer"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CONVERT = "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER) in Transformers"

_BY_MODEL_TYPE = {
    "bert": "Bert",
    "gpt2": "GPT2",
}
_BY_MODEL_TYPE |= dict.fromkeys(["gemma2", "gemma3", "gemma3_text"], "Gemma")
_BY_MODEL_TYPE |= dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], "Qwen2")
_BY_FILE = {"vocab.txt": "Bert", "vocab.json": "GPT2"}
_SAME_AS = dict.fromkeys(["DistilBert", "Electra", "MobileBert"], "Bert") | {"Bart": "Roberta"}
_GENERIC = ("PreTrained", "TokenizersBackend")
_DEFAULT_ROLES = {
    "Bert": {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    "GPT2": dict.fromkeys(["bos_token", "eos_token", "unk_token"], END),
    "Qwen2": dict.fromkeys(["eos_token", "unk_token", "pad_token"], END),
    "Llama": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
}
_UNSTATED = {"use_regex": True, "byte_fallback": False, "ignore_merges": False}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def auto_tokenizer(file: Path, spec: Json | None) -> tuple[Json, Json, Json]:
    """The spec, the class's special tokens, and what the folder states. With no `spec`, `file` is a vocabulary."""
    config, token_map, model = (
        read_json(file.parent / name, KEY)
        for name in ("tokenizer_config.json", "special_tokens_map.json", "config.json")
    )
    # The map is the older file, and has the last word until `added_tokens_decoder` replaces it.
    config = token_map | config if "added_tokens_decoder" in config else config | token_map
    if config.get("split_special_tokens"):
        raise InputError(
            f"{file.parent}: split_special_tokens is not implemented. Remove it from tokenizer_config.json."
        )
    kind, from_vocabulary = _class_of(config, model), spec is None
    if spec is None:
        kind = kind or _BY_FILE[file.name]
        spec = _from_vocabulary(file, kind, config)
    vocab = _vocab_of(spec)
    # Published Llamas with a byte-level vocabulary name the wrong class.
    if kind == "Llama" and "ByteLevel" in str([spec.get("pre_tokenizer"), spec.get("decoder")]):
        kind = ""
    defaults = {k: v for k, v in _DEFAULT_ROLES.get(kind, {}).items() if v in vocab and k not in config}
    stated = defaults | config
    if added := _added_tokens(spec, vocab, stated, file.parent):
        spec = spec | {"added_tokens": added}
    wanted = _pipeline(kind, spec["model"], stated)
    # Transformers 5 reads `add_bos_token` and `add_eos_token` only where there is no tokenizer.json.
    if from_vocabulary or (kind == "Bert" and wanted and not spec.get("post_processor")):
        wanted["post_processor"] = _post_processor(kind, stated, _vocab_of(spec))
    return spec | {k: v for k, v in wanted.items() if not _agrees(spec.get(k), v)}, defaults, config


def byte_level(prefix_space: bool = False, use_regex: bool = True) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def qwen_pre_tokenizer(prefix_space: bool = False) -> Json:
    split = {"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level(prefix_space, use_regex=False)]}


def splits_as_qwen(spec: Json) -> bool:
    return _agrees(spec.get("pre_tokenizer"), qwen_pre_tokenizer())


def content_of(token: object) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _class_of(config: Json, model: Json) -> str:
    stated = config.get("tokenizer_class") or model.get("tokenizer_class") or ""
    stated, model_type = stated.removesuffix("Fast").removesuffix("Tokenizer"), model.get("model_type", "")
    if stated in _GENERIC or (stated and model_type in ("mistral", "mixtral")):
        return _GENERIC[0]
    if not stated or model_type == "qwen2":
        return _BY_MODEL_TYPE.get(model_type, "")
    return _SAME_AS.get(stated, stated)


def _from_vocabulary(file: Path, kind: str, config: Json) -> Json:
    if file.name == "vocab.txt" and kind == "Bert":
        lines = read_text(file, KEY).removesuffix("\n").split("\n")
        model = {
            "type": "WordPiece",
            "unk_token": content_of(config.get("unk_token")) or "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {line.rstrip(): id_ for id_, line in enumerate(lines)},
        }
        return bare_spec(model, {"type": "WordPiece", "prefix": "##", "cleanup": True})
    if file.name == "vocab.json" and kind in ("GPT2", "Qwen2"):
        lines = read_text(file.parent / "merges.txt", KEY).split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        return bare_spec({"type": "BPE", "vocab": read_json(file, KEY), "merges": merges}, byte_level())
    raise InputError(
        f"{file.parent} has no tokenizer.json, and reading {file.name} as a {kind}Tokenizer is not implemented. "
        f"Write one with {CONVERT}, and set data.tokenizer=FOLDER."
    )


def _pipeline(kind: str, model: Json, config: Json) -> Json:
    """The parts that the class puts in place of the file's."""
    prefix_space = config.get("add_prefix_space")
    if kind == "Bert" and "max_input_chars_per_word" in model:
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": bool(config.get("do_lower_case", True)),
        }
        return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    if "merges" not in model:
        return {}
    match kind:
        case "GPT2" | "Roberta":
            normalizer, words = None, byte_level(bool(prefix_space))
        case "Qwen2":
            normalizer, words = {"type": "NFC"}, qwen_pre_tokenizer(bool(prefix_space))
        case "Llama":
            # With "first", text that follows a special token gets no space before it.
            scheme = "never" if prefix_space is False else "always" if config.get("legacy") else "first"
            words = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
            normalizer = None
        case "Gemma":
            normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
            words = {
                "type": "Split",
                "pattern": {"String": " "},
                "behavior": "MergedWithPrevious",
                "invert": False,
            }
        case _:
            return {}
    options = {"byte_fallback": kind in ("Llama", "Gemma"), "ignore_merges": False}
    rebuilt = {} if _agrees(model, options) else {"model": model | options}
    return {"normalizer": normalizer, "pre_tokenizer": words, **rebuilt}


def _post_processor(kind: str, config: Json, vocab: dict[str, int]) -> Json:
    roles = ["cls", "sep"] if kind == "Bert" else ["bos", "eos"]
    start, end = (
        content_of(config.get(f"{role}_token")) if config.get(f"add_{role}_token", kind == "Bert") else None
        for role in roles
    )

    def around(text: str, first: str | None) -> list[Json]:
        before, after = (
            [{"SpecialToken": {"id": each, "type_id": 0}}] if each else [] for each in (first, end)
        )
        return [*before, {"Sequence": {"id": text, "type_id": 0}}, *after]

    return {
        "type": "TemplateProcessing",
        "single": around("A", start),
        "pair": around("A", start) + around("B", None),
        "special_tokens": {
            each: {"id": each, "ids": [vocab[each]], "tokens": [each]} for each in (start, end) if each
        },
    }


def _added_tokens(spec: Json, vocab: dict[str, int], config: Json, folder: Path) -> list[Json]:
    """A token that the vocabulary lacks gets the next free id, whichever its file states."""
    tokens = {token["content"]: token for token in spec.get("added_tokens") or ()}
    special = {content: each for each in _special_tokens(config) if (content := content_of(each))}
    if "added_tokens_decoder" in config:
        listed = [
            token for _, token in sorted(config["added_tokens_decoder"].items(), key=lambda x: int(x[0]))
        ]
    else:
        ids = read_json(folder / "added_tokens.json", KEY)
        new = sorted(ids.keys() - tokens.keys(), key=ids.__getitem__)
        listed = [{"content": content, "special": content in special} for content in new]
    known = tokens.keys() | {token["content"] for token in listed}
    listed += [
        (each if isinstance(each, dict) else {"content": each}) | {"special": True}
        for content, each in special.items()
        if content not in known
    ]
    free = max(vocab.values(), default=-1) + 1
    for token in listed:
        content, flags = token["content"], {flag: token[flag] for flag in _FLAGS if flag in token}
        id_ = vocab.get(content, free)
        free += id_ == free
        tokens[content] = (
            added_token(id_, content, token.get("special", False)) | tokens.get(content, {}) | flags
        )
    return [*tokens.values()]


def _special_tokens(config: Json) -> Iterator[object]:
    """In the order in which Transformers gives them ids."""
    yield from (config.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
    yield from (token for key, token in config.items() if key.endswith("_token"))
    for more in (config.get(f"{which}_special_tokens") or () for which in ("extra", "additional")):
        yield from more.values() if isinstance(more, dict) else more


def _vocab_of(spec: Json) -> dict[str, int]:
    vocab = spec["model"]["vocab"]
    vocab = vocab if isinstance(vocab, dict) else {piece: id_ for id_, (piece, _) in enumerate(vocab)}
    return vocab | {token["content"]: token["id"] for token in spec.get("added_tokens") or ()}


def _agrees(found: Any, wanted: Any) -> bool:
    if isinstance(found, dict) and isinstance(wanted, dict):
        keys = wanted.keys() - {"trim_offsets"}
        return all(_agrees(found.get(key, _UNSTATED.get(key)), wanted[key]) for key in keys)
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_agrees, found, wanted))
    return found == wanted
