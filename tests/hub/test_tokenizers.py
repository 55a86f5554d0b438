"""Tokenizers and configs beside Transformers' own reading and writing of them."""

import pytest

from meshrun.configs.families import FAMILIES
from meshrun.configs.hub.config_json import keys_from_hub
from meshrun.corpus.tokenizer.bpe import train_bpe
from meshrun.corpus.tokenizer.files import find_tokenizer
from tests.corpus.folders import CASES
from tests.corpus.samples import DOCUMENTS

pytestmark = pytest.mark.hub

SCRIPT = "ids_in_transformers.py"
PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "dslim/bert-base-NER"]
TEXTS = [
    "Ünïcode e\u0301 日本語 😀",
    " a  12\n\n1. don't\t",
    "[MASK] <|endoftext|>x<|im_end|>\n",
    *DOCUMENTS[5:7],
]
TEMPLATES = {"default": "D", "tool_use": "T"}


@pytest.fixture(scope="module")
def asked(tmp_path_factory, in_transformers):
    root = tmp_path_factory.mktemp("tokenizers")
    trained = train_bpe(DOCUMENTS, 280)
    trained.settings |= {"chat_template": "D", "chat_templates": {"tool_use": "T"}}
    trained.save(root / "trained")
    questions = {
        name: {"name": case.write(root / str(n)), "texts": [case.text]}
        for n, (name, case) in enumerate(CASES.items())
    }
    questions |= {name: {"name": name, "texts": TEXTS} for name in PUBLISHED}
    questions["trained"] = {"name": str(root / "trained"), "texts": TEXTS}
    return questions, in_transformers(questions, SCRIPT)


@pytest.mark.parametrize("name", [*CASES, *PUBLISHED, "trained"])
def test_the_same_ids(asked, name):
    question, theirs = (each[name] for each in asked)
    ours, texts = find_tokenizer(question["name"], None), question["texts"]
    assert [ids.tolist() for ids in ours.encode_chat(texts)] == theirs["plain"]
    assert (
        ours.encode(texts[0]).tolist() == theirs["dressed"][: len(ours.start_ids) + len(theirs["plain"][0])]
    )
    assert theirs["end"] in (None, ours.eos_id)


def test_transformers_4_and_5_load_a_trained_tokenizer_with_its_named_templates(asked, in_transformers):
    older = in_transformers({0: asked[0]["trained"]}, SCRIPT, older=True)[0]
    assert older == asked[1]["trained"]
    assert (older["templates"], older["size"]) == (TEMPLATES, 280)


@pytest.mark.parametrize("older", [True, False])
def test_a_config_that_is_written_out_in_full_means_what_an_empty_one_does(older, in_transformers, capsys):
    # test_checkpoints.py has these. Transformers 4 lacks some of the next, and has other defaults than 5 for OLMo.
    names = FAMILIES.keys() - {"qwen3_5", "qwen3_5_moe", "gemma4", "glm4_moe"}
    names -= {"deepseek_v3", "gpt_oss", "olmo3", "smollm3", "phi3"} if older else set()
    questions = {name: {"model_type": FAMILIES[name].hub.model_type} for name in names}
    for name, written in in_transformers(questions, SCRIPT, older).items():
        short, full, empty = (
            FAMILIES[name].model_validate(keys_from_hub(each, name)).model_dump(exclude={"max_positions"})
            for each in (*written, questions[name])
        )
        assert short == full == empty
    assert "ignored" not in capsys.readouterr().err
