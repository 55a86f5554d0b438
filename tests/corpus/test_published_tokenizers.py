"""A model's folder gives Transformers' ids, and its tokenizer has to be the model's."""

import json

import pytest

from meshrun.common.errors import InputError
from meshrun.configs import load_config
from meshrun.corpus import load_saved_tokenizer, load_tokenizer
from meshrun.corpus.tokenizer import ByteTokenizer
from meshrun.corpus.tokenizer.files import is_as_written
from meshrun.corpus.tokenizer.vocabulary import fitting_tokenizer
from meshrun.inference.source import open_model
from tests.corpus.folders import BERT_VOCABULARY, CASES, GENERIC, GPT2, Case, config
from tests.corpus.samples import word_tokenizer, write
from tests.support import REFERENCES


def folder_of(files):
    return Case(files, "", []).write("model")


@pytest.mark.parametrize("name", CASES)
def test_a_folder_gives_the_ids_of_transformers_and_keeps_them_when_saved(name, data):
    case = CASES[name]
    (tokenizer := load_tokenizer(data(tokenizer=case.write("model")))).save("saved")
    assert load_saved_tokenizer("saved") == tokenizer
    for each in (tokenizer, load_tokenizer(data(tokenizer="saved"))):
        assert each.encode(case.text).tolist() == [*case.start, *case.ids]


def test_a_pipeline_that_already_agrees_keeps_its_fingerprint(data):
    folder = folder_of(GPT2 | config("GPT2Tokenizer", add_prefix_space=False))
    assert load_tokenizer(data(tokenizer=folder)) == load_tokenizer(
        data(tokenizer=f"{folder}/tokenizer.json")
    )


def test_a_run_knows_the_folder_that_it_took_at_its_word(data):
    folder = CASES["llama"].write("model")
    load_tokenizer(data(tokenizer=f"{folder}/tokenizer.json")).save("run")
    saved = load_saved_tokenizer("run")
    assert saved.encode("a</s>b").tolist() == [6, 2, 7]
    assert saved != load_tokenizer(data(tokenizer=folder))
    assert is_as_written(saved, data(tokenizer=folder))
    for other in ("bytes", CASES["prefix space"].write("other"), CASES["vocab.txt"].write("bert")):
        assert not is_as_written(saved, data(tokenizer=other))


def test_a_runs_end_token_does_not_become_an_added_token(data):
    load_tokenizer(data(tokenizer=folder_of(GPT2), eos_token="a")).save("run")
    write("run/versions.json", '{"format": 1, "python": "3.12"}')
    assert load_tokenizer(data(tokenizer="run")).encode(" a").tolist() == [4]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.model": "pieces"}, r"has no tokenizer\.json.*save_pretrained"),
        (BERT_VOCABULARY | config("BertJapaneseTokenizer"), "BertJapaneseTokenizer is not implemented"),
        (GPT2 | config(GENERIC, split_special_tokens=True), "split_special_tokens is not implemented"),
        (GPT2 | config(GENERIC, added_tokens_decoder=[1]), "make no tokenizer"),
        (GPT2 | config(GENERIC, chat_template=[1]), "chat_template is neither"),
    ],
)
def test_what_cannot_be_read_alike_is_refused(files, message, data):
    with pytest.raises(InputError, match=message):
        load_tokenizer(data(tokenizer=folder_of(files)))


def fitted(*keys, rows=4, has_text=True, saved=None):
    write("model/config.json", json.dumps({"model_type": "gemma3_text", "vocab_size": rows}))
    run = load_config("quickstart", ["model.init_from=model", *keys])
    return fitting_tokenizer(run, saved, lambda: load_tokenizer(run.data), has_text)


def test_added_tokens_may_lie_beyond_the_table_and_others_may_not(data):
    word_tokenizer(["?", "<eos>", "a", "b", "<image>"], ["<eos>", "<image>"], "model/tokenizer.json")
    assert fitted().vocab_size == 5
    with pytest.raises(InputError, match=r"5 tokens, but model\.vocab_size is 3"):
        fitted(rows=3)
    with pytest.raises(InputError, match=r"5 tokens, but model\.vocab_size is 4"):
        fitted("data.eos_token=<image>")


def test_a_model_without_a_tokenizer_reads_bytes_only_if_told_to(data):
    with pytest.raises(InputError, match=r"model has no tokenizer\.json.*Set data\.tokenizer"):
        fitted(rows=300)
    assert fitted("data.tokenizer=bytes", rows=300) == ByteTokenizer()
    assert fitted(rows=300, has_text=False) == fitted(rows=300, saved=ByteTokenizer()) == ByteTokenizer()


def test_nor_is_it_evaluated_on_them(data):
    with pytest.raises(InputError, match=r"has no tokenizer\.json"):
        open_model(str(REFERENCES / "gpt2"), ["data.eval=a.txt"])
    for name, source in (("gpt2", "synthetic"), ("vit", "pictures")):
        assert open_model(str(REFERENCES / name), [f"data.eval={source}"])[2] == ByteTokenizer()


def test_a_vocabulary_alone_is_a_models_tokenizer(data):
    loaded = load_config("quickstart", [f"model.init_from={folder_of(BERT_VOCABULARY)}"])
    assert load_tokenizer(loaded.data).encode("mesh").tolist() == [2, 5]
