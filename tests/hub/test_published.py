"""Real weights, from the Hub, beside Transformers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.special
from PIL import Image

from meshrun.cli.main import run
from tests.support import ROOT, TORCH_PYTHON, logits_of, meshrun, opened, write_records

pytestmark = pytest.mark.hub

TEXT, VIT = "The capital of France is", "google/vit-base-patch16-224"
QUESTIONS = {
    "openai-community/gpt2": {"text": TEXT},
    "HuggingFaceTB/SmolLM2-135M": {"text": TEXT},
    "HuggingFaceTB/SmolLM2-135M-Instruct": {"chat": [{"role": "user", "content": TEXT}]},
    "google-bert/bert-base-uncased": {"text": "The capital of France is [MASK]."},
}
OPTIMISED = {"XLA_FLAGS": ""}  # Real models run for long enough to repay the compiling.


def greedy(model, prompt, *flags):
    """From a process of its own: on this one's eight simulated devices, a real model is several times slower."""
    options = "--prompt", prompt, "--temperature=0", "--max-tokens=20", *flags
    return meshrun("sample", model, *options, env=OPTIMISED).stdout


@pytest.fixture(scope="module")
def picture(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("images") / "goldfish, Carassius auratus").mkdir()
    colours = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    Image.fromarray(colours).resize((300, 200), Image.Resampling.BICUBIC).save(folder / "a.png")
    return folder / "a.png"


@pytest.fixture(scope="module")
def expected(in_transformers, picture):
    questions = QUESTIONS | {VIT: {"image": str(picture)}}
    return in_transformers({name: {"name": name, **each} for name, each in questions.items()})


@pytest.mark.parametrize("name", [*QUESTIONS, VIT])
def test_logits_and_greedy_text_match(expected, name):
    theirs = expected[name]
    inputs = np.array(theirs["inputs"], np.float32 if name == VIT else np.int32)
    np.testing.assert_allclose(logits_of(*opened(name), inputs), theirs["logits"], atol=1e-3, rtol=0)
    if "greedy" in theirs:
        chat = ["--chat"] * ("chat" in QUESTIONS[name])
        assert greedy(name, TEXT, *chat) == theirs["greedy"] + "\n"


def test_images_and_texts_are_prepared_as_transformers_does(expected, picture, tmp_path, capsys):
    assert run(["eval", VIT, f"data.eval={picture.parent.parent}", "--json"]) == 0
    loss = -scipy.special.log_softmax(expected[VIT]["logits"][0])[1]
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss, abs=1e-3)

    bert = "google-bert/bert-base-uncased"
    file = write_records(tmp_path / "a.jsonl", [QUESTIONS[bert] | {"label": label} for label in "ab"])
    assert (
        run(["data", "show", f"model.init_from={bert}", "task.name=classify", f"data.train={file}", "--json"])
        == 0
    )
    batch = json.loads(capsys.readouterr().out)
    assert [batch["tokens"][0][: sum(batch["segments"][0])]] == expected[bert]["inputs"]


def test_sft_follows_pytorch_and_its_export_answers_alike(in_transformers, tmp_path):
    command = [sys.executable, ROOT / "benchmarks/sft_against_torch.py", TORCH_PYTHON, "--keep", tmp_path]
    subprocess.run(command, check=True, env=os.environ | OPTIMISED)
    ours, theirs = json.loads((tmp_path / "losses.json").read_text())
    assert len(ours) == 20
    np.testing.assert_allclose(ours, theirs, atol=1e-3, rtol=0)

    question, export = "What is 7 plus 5?", str(tmp_path / "export")
    meshrun("export", tmp_path / "run", export)
    answer = in_transformers({0: {"name": export, "chat": [{"role": "user", "content": question}]}})[0]
    assert greedy(tmp_path / "run", question, "--chat") == answer["greedy"] + "\n"
    assert answer["odd_weights"] == []
