"""PEFT's adapters here, and ours in PEFT."""

import json
import subprocess

import numpy as np
import pytest

from meshrun.cli.main import run
from meshrun.configs.loading import config_from
from tests.hub.test_checkpoints import PUBLISHED
from tests.inference.adapted_runs import begun, saved_run
from tests.support import REFERENCES, ROOT, TORCH_PYTHON, logits_of, opened

pytestmark = pytest.mark.hub

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
QV = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]}
# A base, PEFT's settings, and the targets with which a run of rank 2 goes on training the adapter.
THEIRS = {
    "patterns": (
        "qwen2",
        {"r": 2, "target_modules": "all-linear", "use_rslora": True, "layers_to_transform": None}
        | {"rank_pattern": {"k_proj": 3}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}, "bias": "all"},
        None,
    ),
    "one-layer": ("llama", QV | {"layers_to_transform": [1], "modules_to_save": ["lm_head", "norm"]}, None),
    "tables": ("llama", {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}, None),
    "conv1d": ("gpt2", {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True}, "[c_attn]"),
    "experts": ("mixtral", QV | {"target_parameters": EXPERTS}, "[q_proj, v_proj, experts]"),
    "router": ("qwen3_moe", QV | {"target_parameters": [EXPERTS[0], "mlp.gate.weight"]}, None),
    "interleaved": ("gpt_oss", QV | {"target_parameters": EXPERTS}, None),
    "wrapper": ("wrapped-gemma3", QV, "[q_proj, v_proj]"),
    "renamed": ("vit", {"r": 2, "target_modules": "all-linear", "modules_to_save": ["classifier"]}, None),
}
OURS = {
    "deepseek_v3": "[all-linear, experts]",
    "gpt_oss": "[experts]",
    "gemma4-experts": "[mlp, experts]",
    "phi3": "[all-linear]",
    "vit": "[all-linear]",
    "wrapped-gemma3": "[q_proj]",
    "wrapped-qwen3_5_moe": "[all-linear, experts]",
    "wrapped-kimi_k25": "[mlp, experts]",
}


@pytest.fixture(scope="module")
def in_peft():
    command = [TORCH_PYTHON, ROOT / "tests/hub/adapters_in_peft.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(action, **arguments):
            print(json.dumps([action, arguments], default=str), file=process.stdin, flush=True)
            assert process.stdout
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer

        yield ask


@pytest.fixture
def base(in_peft, tmp_path):
    def folder(name):
        if not name.startswith("wrapped-"):
            return REFERENCES / name
        made = PUBLISHED[name.removeprefix("wrapped-")]
        in_peft(
            "write_model", folder=tmp_path / "base", model_type=made["model_type"], settings=made["settings"]
        )
        return tmp_path / "base"

    return folder


def assert_gives(model, answer):
    inputs = np.array(answer["inputs"])
    ours = logits_of(*model, inputs.astype(np.float32) if inputs.ndim == 4 else inputs)
    np.testing.assert_allclose(ours, answer["logits"], atol=1e-4)


def exported(folder):
    out = f"{folder}-adapter"
    assert run(["export", str(folder), out, "--adapter"]) == 0
    return out


@pytest.mark.parametrize("name", THEIRS)
def test_a_run_begins_with_the_logits_of_pefts_adapter(name, in_peft, base, tmp_path, capsys):
    source, settings, targets = THEIRS[name]
    answer = in_peft("write_adapter", folder=tmp_path / "theirs", base=base(source), settings=settings)
    lora = [f"model.lora={{rank: 2, targets: {targets}}}"] if targets else []
    assert_gives(begun(config_from({}, [f"model.init_from={tmp_path}/theirs", *lora])), answer)
    assert ("is trained further" if targets else "is merged into") in capsys.readouterr().err


@pytest.mark.parametrize("name", OURS)
def test_peft_gives_the_runs_logits(name, in_peft, base, tmp_path):
    folder = saved_run(tmp_path / "run", base(name), f"model.lora={{rank: 2, targets: {OURS[name]}}}")
    adapter, ours = exported(folder), opened(folder)
    for kind in [None, "AutoModelForCausalLM"] if "qwen3_5" in name else [None]:
        assert_gives(ours, in_peft("run_adapter", folder=adapter, kind=kind))


def test_peft_gives_the_logits_of_a_chain_on_its_first_base(in_peft, tmp_path):
    settings = {"r": 3, "target_modules": ["qkv_proj"], "layers_to_transform": [0], "use_rslora": True}
    in_peft("write_adapter", folder=tmp_path / "theirs", base=REFERENCES / "phi3", settings=settings)
    first = saved_run(tmp_path / "sft", tmp_path / "theirs", "model.lora={rank: 2, targets: [mlp]}")
    second = saved_run(tmp_path / "dpo", first, "model.lora={rank: 4, alpha: 3}")
    assert_gives(opened(second), in_peft("run_adapter", folder=exported(second)))
