"""Small tokenizers on which tokenizer.json alone and Transformers disagree, with the ids that Transformers gives.

tests/hub/test_tokenizers.py checks those ids against Transformers itself.
"""

import json
from typing import NamedTuple

from tests.corpus.samples import write


class Case(NamedTuple):
    files: dict
    text: str
    ids: list[int]
    start: tuple[int, ...] = ()

    def write(self, folder):
        for name, content in self.files.items():
            write(f"{folder}/{name}", content if isinstance(content, str) else json.dumps(content))
        return str(folder)


def numbered(tokens):
    return {token: id_ for id_, token in enumerate(tokens)}


def token(content, **flags):
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": content, "special": True} | unset | flags


def spec(model, special, **parts):
    added = [{"id": model["vocab"][each], **token(each)} for each in special]
    return {"tokenizer.json": {"version": "1.0", "added_tokens": added, "model": model, **parts}}


def config(name, **keys):
    return {"tokenizer_config.json": {"tokenizer_class": name, **keys}}


PIECES = numbered(["<unk>", "<s>", "</s>", "▁", "a", "b", "▁a", "▁b"])
SPACES = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
LLAMA = spec(
    {"type": "BPE", "vocab": PIECES, "merges": ["▁ a", "▁ b"]},
    ["<unk>", "<s>", "</s>"],
    normalizer={"type": "Sequence", "normalizers": SPACES},
)
BYTES = numbered(["<|endoftext|>", "Ġ", "a", "1", "Ġa", "11", "Ã", "©", "<s>"])
MERGES = {"type": "BPE", "vocab": BYTES, "merges": ["Ġ a", "1 1"]}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
GPT2 = spec(MERGES, ["<|endoftext|>"], pre_tokenizer=BYTE_LEVEL)
GPT2_VOCABULARY = {"vocab.json": BYTES, "merges.txt": "#version: 0.2\nĠ a\n1 1\n"}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "mesh", "Mesh", "##es"]
BERT_VOCABULARY = {"vocab.txt": "\n".join(WORDS) + "\n", "config.json": {"model_type": "bert"}}
PREFIXES = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
CASED = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": False}
BERT = spec(
    {"type": "WordPiece", "vocab": numbered(WORDS), **PREFIXES},
    WORDS[:5],
    normalizer={"type": "BertNormalizer", **CASED},
    pre_tokenizer={"type": "BertPreTokenizer"},
)
GENERIC = "PreTrainedTokenizerFast"

CASES = {
    "llama": Case(LLAMA | config("LlamaTokenizer", legacy=False), "a</s>b", [6, 2, 5]),
    "llama, legacy": Case(LLAMA | config("LlamaTokenizerFast", legacy=True), " a</s>b", [6, 2, 7]),
    "llama, no space": Case(LLAMA | config("LlamaTokenizer", add_prefix_space=False), "a b", [4, 7]),
    "llama's class in a mistral": Case(
        LLAMA | config("LlamaTokenizer") | {"config.json": {"model_type": "mistral"}}, "a</s>b", [6, 2, 7]
    ),
    "llama's class on bytes": Case(GPT2 | config("LlamaTokenizerFast"), "a a", [2, 4]),
    "gemma": Case(
        LLAMA
        | config(
            "GemmaTokenizer", **dict.fromkeys(["bos_token", "eos_token", "pad_token", "mask_token"], "</s>")
        ),
        "a b",
        [4, 7],
    ),
    "prefix space": Case(GPT2 | config("GPT2Tokenizer", add_prefix_space=True), "a a", [4, 4]),
    "add_bos_token beside tokenizer.json": Case(
        GPT2 | config("GPT2Tokenizer", add_bos_token=True, bos_token="<s>"), "a<s>", [2, 8]
    ),
    "any qwen2": Case(
        GPT2 | config("GPT2Tokenizer") | {"config.json": {"model_type": "qwen2"}}, "11e\u0301", [3, 3, 6, 7]
    ),
    "vocab.json": Case(GPT2_VOCABULARY | config("GPT2Tokenizer"), "11 a<|endoftext|>", [5, 4, 0]),
    "vocab.json, add_bos_token": Case(
        GPT2_VOCABULARY | config("GPT2Tokenizer", add_bos_token=True, bos_token="<s>"), "a", [2], (8,)
    ),
    "vocab.txt": Case(BERT_VOCABULARY, "Méshes [MASK]", [5, 7, 4], (2,)),
    "vocab.txt, cased": Case(
        BERT_VOCABULARY | config("BertTokenizer", do_lower_case=False), "Mesh", [6], (2,)
    ),
    "do_lower_case": Case(BERT | config("BertTokenizerFast", do_lower_case=True), "Mesh", [5], (2,)),
    "added_tokens_decoder": Case(
        GPT2 | config(GENERIC, added_tokens_decoder={"10": token("<y>", lstrip=True), "9": token("<x>")}),
        "<x> <y>",
        [9, 10],
    ),
    "flags in added_tokens_decoder": Case(
        GPT2 | config(GENERIC, added_tokens_decoder={"0": token("<|endoftext|>", rstrip=True)}),
        "<|endoftext|> a",
        [0, 2],
    ),
    "added_tokens.json": Case(
        GPT2 | config(GENERIC) | {"added_tokens.json": {"<y>": 10, "<x>": 9}}, "<y>a<x>", [10, 2, 9]
    ),
    "new special tokens": Case(
        GPT2
        | config(
            GENERIC, additional_special_tokens=["<z>"], image_token="<i>", pad_token="<p>", eos_token="<e>"
        ),
        "<e><p><i><z>",
        [9, 10, 11, 12],
    ),
    "special_tokens_map.json": Case(
        GPT2 | config(GENERIC, eos_token="<|endoftext|>") | {"special_tokens_map.json": {"eos_token": "<e>"}},
        "a<e>",
        [2, 9],
    ),
}
