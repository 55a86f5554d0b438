import itertools
import random
from collections import Counter
from pathlib import Path

import pytest

from meshrun.cli.main import run
from meshrun.corpus import load_tokenizer, sources
from meshrun.corpus.tokenizer.bpe import train_bpe
from tests.corpus.samples import DOCUMENTS, jsonl, write


def by_recounting(words):
    """BPE as the paper has it: count all pairs before each merge."""
    words, tokens = [[*word] for word in words], [*map(chr, range(256))]
    while pairs := Counter(pair for word in words for pair in itertools.pairwise(word)):
        best = min(pairs, key=lambda pair: (-pairs[pair], *map(tokens.index, pair)))
        tokens.append("".join(best))
        yield [*best]
        for word in words:
            for n in range(len(word)):
                if tuple(word[n : n + 2]) == best:
                    word[n : n + 2] = tokens[-1:]


@pytest.mark.parametrize("letters", ["a", "ab", "abcd"])
def test_merges_are_those_of_the_plain_algorithm(letters):
    draw = random.Random(0)
    words = ["".join(draw.choices(letters, k=draw.randint(1, 12))) for _ in range(60)]
    assert train_bpe(words, 1000).spec["model"]["merges"] == [*by_recounting(words)]


def train(*words):
    return run(["data", "tokenizer", "data.train=a.jsonl", *words])


def test_the_command_writes_a_tokenizer_that_loses_nothing(data, capsys):
    write("a.jsonl", jsonl(DOCUMENTS))
    assert train("--vocab-size=280", "--out=first") == 0
    assert "Learnt 280 tokens" in capsys.readouterr().out
    tokenizer = load_tokenizer(data(tokenizer="first"))
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (280, 279)
    assert len(tokenizer.encode(" more words")) == 2
    unseen = "".join(map(chr, range(0x800))) + "e\u0301 🦉<|endoftext|>"
    assert tokenizer.decode(tokenizer.encode(unseen)) == unseen

    write("a.jsonl", jsonl(DOCUMENTS[::-1]))
    assert train("model.vocab_size=280", "--output=second") == 0
    assert Path("first/tokenizer.json").read_bytes() == Path("second/tokenizer.json").read_bytes()
    assert train("--vocab-size=5000", "--out=third") == 0
    assert "too few distinct words for 5,000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vocab-size=256", "--out=new"], "from 257"),
        (["model.vocab_size=null", "--out=new"], "--vocab-size"),
        (["--vocab-size=300", "--out=mine"], "is not empty"),
        (["--vocab-size=300", "--out=new", "data.train=synthetic"], "has no text"),
    ],
)
def test_refusals_write_nothing(words, message, data, capsys):
    write("a.jsonl", jsonl(DOCUMENTS))
    write("mine/tokenizer.json", "mine")
    assert train(*words) == 2
    assert message in capsys.readouterr().err
    assert (Path("mine/tokenizer.json").read_text(), Path("new").exists()) == ("mine", False)


def test_the_sample_is_even_over_sources_and_reaches_their_ends(data, small_pieces, monkeypatch):
    monkeypatch.setattr("meshrun.corpus.scans.SAMPLED_STRETCH", 300)
    large, other = jsonl(["a" * 50] * 500 + ["z" * 50] * 500), jsonl(["b" * 50] * 100)
    config = data(train=[write("a.jsonl", large), write("b.jsonl", other), write("c.txt", "c" * 100)])
    found = Counter("".join(sources.training_texts(config, 2100)))
    assert (found["a"] + found["z"], found["b"], found["c"]) == (1000, 1000, 100)
    assert found["z"] >= 400
    assert len("".join(sources.training_texts(config, 10**6))) == 55_100
