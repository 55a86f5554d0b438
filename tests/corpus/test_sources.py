import os

import numpy as np
import pytest
import scipy.stats

from meshrun.common.errors import InputError
from meshrun.corpus import load_tokenizer, open_corpus, open_eval, prepare
from tests.corpus.samples import byte_stream, run_on, word_tokenizer, write


def contents(sets):
    return [(label, tokens.read(0, 10**6).tolist()) for label, tokens in sets.items()]


def test_a_fraction_leaves_the_end_of_each_source(data):
    train = [{"path": write("z.txt", "012345678"), "name": "digits"}, write("a.txt", "abcdefghijklmn")]
    config = data(train=train, eval=0.2)
    corpus = open_corpus(run_on(config, 512))
    assert corpus.vocab_size == 512
    assert contents(corpus.train) == [("digits", list(b"01234567")), ("a.txt", list(b"abcdefghijkl"))]
    assert contents(corpus.eval) == [("digits", byte_stream("8")), ("a.txt", byte_stream("mn"))]
    assert contents(open_eval(run_on(config, 512), corpus.tokenizer).eval) == contents(corpus.eval)


def test_named_sets_open_without_the_training_files(data):
    sets = {"b": write("b.txt", "ba"), "a": write("a.txt", "ax")}
    config = data(train=write("train.txt", "abab"), eval=sets, tokenizer="chars")
    corpus = open_corpus(run_on(config))
    os.remove("train.txt")
    assert corpus.vocab_size == 4
    assert contents(open_eval(run_on(config, 4), corpus.tokenizer).eval) == [
        ("b", [1, 0, 2]),
        ("a", [0, 3, 2]),
    ]


def test_a_given_tokenizer_overrides_the_config(data):
    corpus = open_corpus(
        run_on(data(train=write("a.txt", "ab"), tokenizer="gone.json")), load_tokenizer(data())
    )
    assert contents(corpus.train) == [("a.txt", byte_stream("ab"))]
    assert corpus.eval == {}


@pytest.mark.parametrize("vocab_size", [16, 256, 300])
def test_synthetic_tokens_are_uniform_and_never_end_a_document(vocab_size, data):
    config = data(train="synthetic", eval=0.1, tokenizer="gone.json", seq_len=8, batch_size=2)
    corpus = open_corpus(run_on(config, vocab_size))
    train, held_out = corpus.train["synthetic"], corpus.eval["synthetic"]
    far = len(train) - 50_000
    ids = train.read(far, far + 50_000)
    values, counts = np.unique(ids, return_counts=True)
    assert ids.dtype == np.int32
    assert set(values) == set(range(vocab_size)) - {255}
    assert scipy.stats.chisquare(counts).pvalue > 1e-3
    assert train.read(far + 7, far + 99).tolist() == ids[7:99].tolist()
    assert len(held_out) == 4 * 16 + 1
    assert held_out.read(0, 65).tolist() != train.read(0, 65).tolist()
    assert prepare(run_on(config, vocab_size)).complete


def test_a_tokenizer_larger_than_the_model_is_refused_before_tokenising(data):
    file = word_tokenizer([*map(str, range(299)), "</s>"])
    with pytest.raises(InputError, match=r"300 tokens, but model\.vocab_size is 256"):
        open_corpus(run_on(data(train=write("a.txt", "1 2 3"), tokenizer=file), 256))
    assert not os.path.exists("cache")


@pytest.mark.parametrize("action", [prepare, open_corpus])
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, r"data\.train is not set"),
        ({"train": "*.jsonl"}, r"data\.train: no file matches .*\*\.jsonl"),
        ({"train": "a.txt", "eval": "gone.txt"}, r"data\.eval: no file matches"),
        ({"train": "a.txt", "seq_len": 10}, r"a\.txt has 10 tokens .* = 11"),
        ({"train": "a.txt", "seq_len": 9, "eval": 0.2}, r"a\.txt has 8 tokens .* = 10"),
        ({"train": "empty.txt"}, r"empty\.txt has 0 tokens"),
        ({"train": "a.txt", "eval": "empty.txt"}, r"data\.eval: empty\.txt has 0 tokens"),
        ({"train": "a.txt", "eval": 0.1}, "larger fraction"),
    ],
)
def test_refusals(action, keys, message, data):
    write("a.txt", "123456789")
    write("empty.txt", "")
    with pytest.raises(InputError, match=message):
        action(run_on(data(**keys)))
