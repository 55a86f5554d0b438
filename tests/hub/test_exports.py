"""What Transformers and PEFT make of our folders."""

import json
import os
import subprocess

import numpy as np
import pytest

from meshrun.cli.main import run
from meshrun.configs import load_config
from meshrun.corpus import load_saved_tokenizer
from meshrun.trainer import train
from tests.support import REFERENCES, TORCH_PYTHON, logits_of, opened, tiny, write_documents

pytestmark = pytest.mark.hub

IMPORTED = sorted(path.parent.name for path in REFERENCES.glob("*/config.json"))
FROM_SCRATCH = {
    "windowed": ["model.sliding_window=4"],
    "qk-normed": ["model.qk_norm=true"],
    "chars": ["model.family=gpt2", "model.kv_heads=4", "data.tokenizer=chars"],
}
ADAPTED = ["gpt2", "qwen3_moe", "bert"]
TEXT = "mesh é run"


@pytest.fixture(scope="module")
def exported(tmp_path_factory, in_transformers):
    root, questions = tmp_path_factory.mktemp("exports"), {}

    def export(source, name, *flags):
        assert run(["export", str(source), str(root / name), *flags]) == 0
        return str(root / name)

    for name in IMPORTED:
        inputs = np.load(REFERENCES / name / "expected.npz")["inputs"].tolist()
        questions[name] = {"name": export(REFERENCES / name, name), "inputs": inputs}
    write_documents(root / "text.jsonl")
    for name, keys in FROM_SCRATCH.items():
        data = f"data.train={root}/text.jsonl", "data.seq_len=32"
        train(tiny(*keys, *data, f"run.dir={root}/run-{name}", "mesh={data: 8}"))
        questions[name] = {"name": export(root / f"run-{name}", name), "text": TEXT}
    for name in ADAPTED:
        keys = [f"model.init_from={REFERENCES / name}", "model.lora.rank=2", "mesh={data: 8}", "run.steps=3"]
        keys += ["data={train: synthetic, seq_len: 12}", "optimizer={lr: 0.1, warmup_steps: 0}"]
        train(load_config("quickstart", [*keys, f"run.dir={root}/run-lora-{name}"]))
        adapter = export(root / f"run-lora-{name}", f"lora-{name}", "--adapter")
        questions[f"lora-{name}"] = questions[name] | {"adapter": adapter}
    return root, in_transformers(questions)


@pytest.mark.parametrize("name", IMPORTED)
def test_an_imported_model_comes_back_whole(exported, name):
    answer = exported[1][name]
    assert answer["odd_weights"] == []
    np.testing.assert_allclose(
        answer["logits"], np.load(REFERENCES / name / "expected.npz")["logits"], atol=1e-5
    )


@pytest.mark.parametrize("name", [*FROM_SCRATCH, *(f"lora-{name}" for name in ADAPTED)])
def test_a_trained_model_computes_the_same_there(exported, name):
    folder, answer = exported[0] / f"run-{name}", exported[1][name]
    assert answer["odd_weights"] == []
    np.testing.assert_allclose(
        logits_of(*opened(folder), np.array(answer["inputs"])), answer["logits"], atol=1e-4
    )
    if name in FROM_SCRATCH:
        assert answer["inputs"] == [load_saved_tokenizer(folder).encode(TEXT).tolist()]


def test_transformers_4_reads_the_same_rotation(exported):
    script = "import sys, transformers as t; c = t.AutoConfig.from_pretrained(sys.argv[1]); print(c.to_json_string())"
    older = os.environ | {"PYTHONPATH": str(TORCH_PYTHON.parent.parent / "transformers4")}
    config = json.loads(
        subprocess.check_output([TORCH_PYTHON, "-c", script, exported[0] / "llama"], env=older)
    )
    assert config["transformers_version"].startswith("4.")
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (500, 8)
