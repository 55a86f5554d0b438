"""Against the lengths of the texts themselves."""

import json
import math

import numpy as np
import pytest
import scipy.special

from meshrun.corpus import load_saved_tokenizer, open_eval
from meshrun.corpus.tokenizer import ByteTokenizer, CharTokenizer
from meshrun.trainer.evaluate import as_metrics, evaluate
from meshrun.trainer.text_bytes import text_bytes
from tests.corpus.samples import jsonl, write
from tests.inference.test_sample_and_eval import logits_function
from tests.support import SCALAR, random_weights, step_of, write_records

TEXT = "the café, the 日本 😀 thé"
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE]}
PIECES = [*(f"<0x{n:02X}>" for n in range(256)), *"▁theé", "▁t", "he", "▁the"]
FALLBACK = {"type": "BPE", "byte_fallback": True, "merges": ["▁ t", "h e", "▁t he"]}
LETTERS = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]), "Ġt", "Ã©"]
MERGES = {"type": "BPE", "merges": ["Ġ t", "Ã ©"]}
WORD_PIECE = {"type": "WordPiece", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}


def tokenizer_of(pieces, model, **parts):
    """It puts `<s>` before a text."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    special = ["<s>", "</s>", "<unk>"]
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": n, "content": w, "special": True, **flags} for n, w in enumerate(special)],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": model | {"vocab": {w: n for n, w in enumerate([*special, *pieces])}, "unk_token": "<unk>"},
    }
    write("tokenizer/tokenizer.json", json.dumps(spec | parts))
    return load_saved_tokenizer("tokenizer")


KINDS = {
    "bytes": ByteTokenizer,
    "chars": lambda: CharTokenizer("".join(sorted(set(TEXT) - {"f"}))),
    "byte-level": lambda: tokenizer_of(LETTERS, MERGES, pre_tokenizer=BYTE_LEVEL),
    "byte-level with a first space": lambda: tokenizer_of(
        LETTERS, MERGES, pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}
    ),
    "Llama 2": lambda: tokenizer_of(PIECES, FALLBACK, normalizer=PREPEND),
    "Mistral": lambda: tokenizer_of(PIECES, FALLBACK, pre_tokenizer=METASPACE),
    "Gemma": lambda: tokenizer_of(PIECES, FALLBACK, normalizer=REPLACE),
}


def counted(tokenizer, text):
    ids = np.r_[tokenizer.eos_id, tokenizer.encode(text), tokenizer.eos_id][None]
    return text_bytes(tokenizer).of(ids[:, 1:], ids[:, :-1]).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_of_a_text_add_up_to_its_bytes(kind):
    assert counted(KINDS[kind](), TEXT) == len(TEXT.encode())


def test_word_pieces_get_their_spaces_back():
    pieces, split = ["the", "caf", "##é", ","], {"type": "BertPreTokenizer"}
    assert counted(tokenizer_of(pieces, WORD_PIECE, pre_tokenizer=split), "the café, the") == 14
    assert text_bytes(tokenizer_of(pieces, {"type": "BPE", "merges": []}, pre_tokenizer=split)) is None


def test_it_is_the_loss_in_bits_over_the_bytes_on_a_mesh():
    sets = {"a": ["café", "日本"], "b": ["thé vert"]}
    paths = {name: write(f"{name}.jsonl", jsonl(texts)) for name, texts in sets.items()}
    keys = "model.layers=1", "model.vocab_size=256", f"data.eval={json.dumps(paths)}"
    ours = step_of(*keys, "mesh={fsdp: 2, context: 2}", "step.microbatches=2", devices=4)
    params = random_weights(ours)[0]
    logits = logits_function(step_of(*keys), params)

    def bits(text):
        ids = [*text.encode(), 255]
        return -scipy.special.log_softmax(logits(ids[:-1]), -1)[
            range(len(ids) - 1), ids[1:]
        ].sum() / math.log(2)

    def expected(texts):  # Nothing predicts a document's first byte.
        return pytest.approx(sum(map(bits, texts)) / sum(len(text.encode()) - 1 for text in texts), rel=1e-5)

    metrics = as_metrics(evaluate(ours.objective, params, {}, open_eval(ours.config)))
    assert metrics["eval_bits_per_byte"] == expected(sets["a"] + sets["b"])
    assert metrics["eval_bits_per_byte/b"] == expected(sets["b"])


def result_of(*keys, eos_id=255):
    ours = step_of("model.layers=1", "model.vocab_size=256", *keys)
    corpus = open_eval(ours.config)
    corpus.tokenizer.eos_id = eos_id
    return evaluate(ours.objective, random_weights(ours)[0], {}, corpus)


def test_only_the_replies_count_in_fine_tuning(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"prompt": "日本?", "completion": "où"}] * 3)
    result = result_of("task.name=sft", f"data.eval={path}")
    assert result["bits_per_byte"] == pytest.approx(result["loss"] * 12 / math.log(2) / 9)


def test_it_is_left_out_where_it_would_mean_nothing():
    path = write("a.txt", TEXT)
    mixed = result_of(f"data.eval=[{path}, synthetic]")
    assert ["bits_per_byte" in each for each in (mixed, *mixed["sets"].values())] == [False, True, False]
    assert "bits_per_byte" not in result_of(f"data.eval={path}", eos_id=-1)
    assert "bits_per_byte" not in result_of(f"data.eval={path}", *SCALAR)
