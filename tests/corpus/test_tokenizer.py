import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from meshrun.common.errors import InputError
from meshrun.corpus import load_saved_tokenizer, load_tokenizer
from tests.corpus.samples import DOCUMENTS, jsonl, library_tokenizer, word_tokenizer, write

WORDS = ["<unk>", "<s>", "</s>", "a", "b", "<stop>"]
SPECIAL = ["<unk>", "<s>", "</s>", "<stop>"]
START, END = ({"SpecialToken": {"id": token, "type_id": 0}} for token in ("<s>", "</s>"))
FIRST, SECOND = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
TEMPLATE = {
    "type": "TemplateProcessing",
    "single": [START, FIRST, END],
    "pair": [START, FIRST, SECOND, END],
    "special_tokens": {
        token: {"id": token, "ids": [WORDS.index(token)], "tokens": [token]} for token in ("<s>", "</s>")
    },
}


def test_bytes(data):
    tokenizer = load_tokenizer(data())
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (256, 255)
    assert tokenizer.encode("aé").tolist() == [97, 0xC3, 0xA9]
    assert tokenizer.decode([97, 0xC3, 300, -1, 98]) == "a\ufffdb"


def test_chars_come_from_every_training_source_and_are_scanned_once(data, monkeypatch):
    config = data(
        train=[write("a.txt", "ca"), write("b.jsonl", jsonl(["😀b"]))],
        eval=write("e.txt", "z"),
        tokenizer="chars",
    )
    tokenizer = load_tokenizer(config)
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (6, 4)
    assert tokenizer.encode("abc😀z").tolist() == [0, 1, 2, 3, 5]
    assert tokenizer.decode([3, 99, 0]) == "😀a"
    monkeypatch.delattr("meshrun.corpus.scans.read_documents")
    assert load_tokenizer(config) == tokenizer


@pytest.mark.parametrize("name", ["bytes", "chars"])
def test_saved_built_ins_give_the_same_ids_in_the_library(name, data):
    tokenizer = load_tokenizer(data(train=write("a.txt", "".join(DOCUMENTS)), tokenizer=name))
    tokenizer.save("saved")
    library = library_tokenizer("saved/tokenizer.json")
    end = json.loads(Path("saved/tokenizer_config.json").read_text())["eos_token"]
    assert (library.token_to_id(end), library.get_vocab_size()) == (tokenizer.eos_id, tokenizer.vocab_size)
    assert library.decode(tokenizer.encode(DOCUMENTS[3]).tolist()) == DOCUMENTS[3]
    loaded = load_saved_tokenizer("saved")
    assert (type(loaded), loaded.fingerprint) == (type(tokenizer), tokenizer.fingerprint)

    @settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.text() | st.sampled_from([*DOCUMENTS[:3], "ÿ", end])).map("".join))
    def same_ids(text):
        assert tokenizer.encode(text).tolist() == library.encode(text).ids

    same_ids()


def test_exactly_one_start_token_and_one_end_token(data, stream):
    file = word_tokenizer(WORDS, SPECIAL, post_processor=TEMPLATE)
    tokenizer = load_tokenizer(data(tokenizer=file))
    assert tokenizer.encode("a b").tolist() == tokenizer.encode("<s> a b").tolist() == [1, 3, 4]
    write("a.jsonl", jsonl(["a", " ", "<s> b </s>"]))
    assert stream("a.jsonl", tokenizer=file) == [1, 3, 2, 1, 4, 2]


def test_stored_truncation_and_padding_are_off(data):
    truncation = {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "<unk>",
    }
    file = word_tokenizer(WORDS, SPECIAL, truncation=truncation, padding=padding)
    assert load_tokenizer(data(tokenizer=file)).encode("a b a").tolist() == [3, 4, 3]


def test_where_the_end_token_comes_from(data):
    word_tokenizer(WORDS, SPECIAL)
    assert load_tokenizer(data(tokenizer="words")).eos_id == 2
    for name, content, eos_id in [
        ("config.json", {"eos_token_id": [5, 2]}, 5),
        ("special_tokens_map.json", {"eos_token": {"content": "<s>"}}, 1),
        ("tokenizer_config.json", {"eos_token": "b"}, 1),
        (
            "tokenizer_config.json",
            {"eos_token": "b", "added_tokens_decoder": {}, "chat_template": "{{ messages }}"},
            4,
        ),
    ]:
        write(f"words/{name}", json.dumps(content))
        assert load_tokenizer(data(tokenizer="words")).eos_id == eos_id
    tokenizer = load_tokenizer(data(tokenizer="words", eos_token="a"))
    assert tokenizer.eos_id == 3
    tokenizer.save("saved")
    assert load_saved_tokenizer("saved") == tokenizer != load_tokenizer(data(tokenizer="words"))
    assert json.loads(Path("saved/tokenizer_config.json").read_text())["chat_template"] == "{{ messages }}"


def listed(**templates):
    return json.dumps({"chat_template": [{"name": k, "template": v} for k, v in templates.items()]})


@pytest.mark.parametrize(
    ("files", "default", "others"),
    [
        ({"tokenizer_config.json": listed(tool_use="T", default="D")}, "D", {"tool_use": "T"}),
        ({"tokenizer_config.json": listed(default="D")}, "D", None),
        ({"tokenizer_config.json": listed(rag="R")}, None, {"rag": "R"}),
        ({"chat_template.json": '{"chat_template": "J"}'}, "J", None),
        (
            {"chat_template.json": '{"chat_template": "J"}', "tokenizer_config.json": listed(default="D")},
            "D",
            None,
        ),
        (
            {
                "tokenizer_config.json": listed(default="old", rag="old"),
                "chat_template.jinja": "D",
                "additional_chat_templates/tool_use.jinja": "T",
            },
            "D",
            {"tool_use": "T"},
        ),
    ],
)
def test_named_templates_are_found_and_saved(files, default, others, data):
    word_tokenizer(WORDS, SPECIAL)
    for name, content in files.items():
        write(f"words/{name}", content)
    (tokenizer := load_tokenizer(data(tokenizer="words"))).save("saved")
    for each in (tokenizer, load_saved_tokenizer("saved")):
        assert (each.settings.get("chat_template"), each.settings.get("chat_templates")) == (default, others)


def test_a_bare_tokenizer_gains_an_end_token(data):
    tokenizer = load_tokenizer(data(tokenizer=word_tokenizer(["[UNK]", "a", "b"], ["[UNK]"])))
    assert (tokenizer.vocab_size, tokenizer.eos_id) == (4, 3)
    tokenizer.save("saved")
    assert library_tokenizer("saved/tokenizer.json").token_to_id("<|endoftext|>") == 3
    assert load_saved_tokenizer("saved") == tokenizer


def test_the_fingerprint_follows_content_and_not_the_path(data):
    word_tokenizer(WORDS, SPECIAL)
    shutil.copytree("words", "moved")
    assert load_tokenizer(data(tokenizer="words")).fingerprint == load_saved_tokenizer("moved").fingerprint


def test_swapping_two_ids_rebuilds_the_cache(stream):
    write("a.txt", "a b")
    assert stream("a.txt", tokenizer=word_tokenizer(["?", "a", "b"])) == [1, 2, 3]
    assert stream("a.txt", tokenizer=word_tokenizer(["?", "b", "a"])) == [2, 1, 3]


def test_ids_beyond_sixteen_bits(stream):
    file = word_tokenizer([f"w{i}" for i in range(65_536)])
    assert stream(write("a.txt", "w65535 w1"), tokenizer=file) == [65_535, 1, 65_536]


def test_a_long_text_gets_the_ids_of_the_whole_from_a_tokenizer_that_prepends_a_space(stream, small_pieces):
    vocab = ["<unk>", "</s>", "▁", "a", "b", "\n", "▁a", "ab", "▁ab"]
    model = {
        "type": "BPE",
        "vocab": {token: i for i, token in enumerate(vocab)},
        "merges": ["▁ a", "a b", "▁a b"],
    }
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    file = word_tokenizer(
        vocab, model=model, pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": steps}
    )
    text = "ab abab  b\naab " * 100
    assert stream(write("a.txt", text), tokenizer=file) == [*library_tokenizer(file).encode(text).ids, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer": "words"}, r"data\.eos_token.*<stop>"),
        ({"tokenizer": "words", "eos_token": "<end>"}, r"data\.eos_token: '<end>' is not in"),
        ({"tokenizer": "bytes", "eos_token": "a"}, r"data\.eos_token"),
        ({"tokenizer": "gone/tokenizer.json"}, r"data\.tokenizer: .* does not exist"),
        ({"tokenizer": "other.json"}, r"other\.json is not a tokenizer\.json"),
        ({"tokenizer": "cut.json"}, r"cut\.json: cannot be read as JSON"),
        ({"tokenizer": "chars", "train": "synthetic"}, "`chars` needs text"),
    ],
)
def test_refusals(keys, message, data):
    word_tokenizer(["<unk>", "<stop>"], ["<stop>"])
    write("other.json", '{"layers": 2}')
    write("cut.json", '{"model": ')
    with pytest.raises(InputError, match=message):
        load_tokenizer(data(**keys))


def test_a_hub_name_fetches_tokenizer_files_only(data, monkeypatch):
    word_tokenizer(WORDS, SPECIAL, "hub/tokenizer.json")
    write("hub/tokenizer_config.json", '{"eos_token": "<stop>"}')
    write("hub/additional_chat_templates/rag.jinja", "R")
    write("hub/model.safetensors", "weights")

    def download(name, file):
        if not Path("hub", file).exists():
            raise errors.EntryNotFoundError(file)
        return write(f"snapshot/{file}", Path("hub", file).read_bytes())

    def tree(name, folder):
        return [SimpleNamespace(path=f"{folder}/{file.name}") for file in Path("hub", folder).iterdir()]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", tree)
    tokenizer = load_tokenizer(data(tokenizer="owner/model"))
    assert (tokenizer.eos_id, tokenizer.settings["chat_templates"]) == (5, {"rag": "R"})
    assert not Path("snapshot/model.safetensors").exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, "Check the name"),
        (errors.RemoteEntryNotFoundError, r"has no tokenizer\.json"),
        (errors.LocalEntryNotFoundError, r"the Hub gave no tokenizer\.json"),
    ],
)
def test_hub_failures_are_explained(kind, message, data, monkeypatch):
    def download(name, file):
        raise kind.__new__(kind)  # The constructors want an HTTP response.

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(InputError, match=f"data.tokenizer: owner/model .*{message}"):
        load_tokenizer(data(tokenizer="owner/model"))
