"""Logits, gradients and files against Transformers, through the models that references/make.py writes.

They run optimised code, as users do.
"""

import json

import numpy as np
import pytest

from meshrun.cli.main import run
from meshrun.configs.families import FAMILIES
from meshrun.configs.hub.init_from import describe
from meshrun.inference.exporting import export
from meshrun.inference.source import open_model
from meshrun.planner.counts import parameters
from meshrun.trainer.objective import Objective
from meshrun.trainer.tasks.language_modelling import pack
from tests.support import OPTIMISED, REFERENCES, assert_trees_close, generated, logits_of, opened, tensors

MODELS = sorted(path.parent.name for path in REFERENCES.glob("*/config.json"))


def tiered(names, quick, integration):
    """Each takes ten seconds or more to compile."""
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(integration, pytest.mark.integration)
    return [pytest.param(name, marks=marks.get(name, pytest.mark.slow)) for name in names]


def test_every_family_has_a_reference():
    assert {describe(str(REFERENCES / name))[0]["family"] for name in MODELS} == set(FAMILIES)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_the_number_of_parameters_match(name):
    expected, (ours, weights) = np.load(REFERENCES / name / "expected.npz"), opened(REFERENCES / name)
    logits = logits_of(ours, weights, expected["inputs"], compiler_options=OPTIMISED)
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)
    assert parameters(ours.config.model) == sum(array.size for array in tensors(REFERENCES / name).values())


@pytest.mark.parametrize(
    "name",
    tiered(
        sorted(path.parent.name for path in REFERENCES.glob("*/gradients")),
        ["llama", "gpt2", "mixtral", "gemma2"],
        ["qwen3_5_moe", "deepseek_v3", "gpt_oss"],
    ),
)
def test_the_loss_and_its_gradients_match(name):
    expected = np.load(REFERENCES / name / "expected.npz")
    routed = describe(str(REFERENCES / name))[0].get("experts")
    keys = ["data.seq_len=12", *(["model.balance_loss=0", "model.router_z_loss=0"] if routed else [])]
    ours, weights = opened(REFERENCES / name, *keys)
    batch = pack(list(expected["inputs"]) * 4, 12, eos_id=-1)
    loss, gradients = ours.jit(Objective(ours).gradients, compiler_options=OPTIMISED)(weights, batch, 0)
    np.testing.assert_allclose(loss.total / loss.weight, expected["loss"], rtol=1e-5)
    assert_trees_close(
        gradients,
        opened(REFERENCES / name / "gradients")[1],
        atol=1e-4 if ours.config.model.layers > 5 else 1e-5,
    )


@pytest.mark.parametrize(
    "name",
    tiered(
        [name for name in MODELS if "greedy" in np.load(REFERENCES / name / "expected.npz")],
        ["gpt2", "phi3"],
        ["qwen3_5_moe", "deepseek_v3", "gemma4"],
    ),
)
def test_greedy_text_from_the_cache_matches(name):
    expected = np.load(REFERENCES / name / "expected.npz")["greedy"]
    ours, weights = opened(REFERENCES / name, "data.seq_len=12")
    assert generated(ours, weights, expected[:5], 7) == expected[5:].tolist()


@pytest.mark.parametrize("name", MODELS)
def test_import_then_export_returns_the_same_bits_and_shape(name, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 8000)
    assert run(["export", str(REFERENCES / name), str(tmp_path)]) == 0
    theirs, ours = (
        {key: (array.dtype, array.shape, array.tobytes()) for key, array in tensors(folder).items()}
        for folder in (REFERENCES / name, tmp_path)
    )
    assert ours == theirs
    assert (
        json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"].keys()
        == ours.keys()
    )
    before, after = (open_model(str(each))[1].model for each in (REFERENCES / name, tmp_path))
    elsewhere = {"init_from", *before.kept_elsewhere}
    assert after.model_dump(exclude=elsewhere) == before.model_dump(exclude=elsewhere)


@pytest.mark.parametrize(("name", "dtype"), [("llama", "bfloat16"), ("llama-bf16", "float32")])
def test_an_export_has_the_requested_type(name, dtype, tmp_path):
    assert run(["export", str(REFERENCES / name), str(tmp_path), "--dtype", dtype]) == 0
    config = json.loads((tmp_path / "config.json").read_text())
    assert {str(array.dtype) for array in tensors(tmp_path).values()} == {dtype}
    assert config["dtype"] == config["torch_dtype"] == dtype
