"""A subclass of a family."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import meshrun.models
from meshrun.cli.main import run
from meshrun.configs import InputError, load_config
from meshrun.configs.families import FAMILIES, CustomConfig, LlamaConfig
from meshrun.models.families import MODELS
from meshrun.planner import plan
from meshrun.trainer import sample, train
from tests.inference.test_sample_and_eval import logits_function
from tests.sharding.test_layouts import loss_and_gradients, on_mesh
from tests.support import (
    REFERENCES,
    ROOT,
    assert_trees_close,
    assert_trees_equal,
    generated,
    logits_of,
    opened,
    packed_batch,
    random_weights,
    step_of,
    tensors,
    tiny,
)

RELU, FLAX = "model.family=relu_llama:ReluLlama", "model.family=mine:FlaxLlama"
LLAMA = REFERENCES / "llama"


def test_every_family_is_public_and_names_its_keys():
    for name, model in MODELS.items():
        assert (getattr(meshrun.models, model.__name__), model.config_class) == (model, FAMILIES[name])


def test_it_has_its_familys_keys_and_no_others():
    model = tiny(RELU, "model.rope_theta=500").model
    assert (type(model), model.base, model.rope_theta) == (LlamaConfig, "llama", 500)
    with pytest.raises(InputError, match=r"model\.experts is not a key of this family"):
        tiny(RELU, "model.experts=2")
    with pytest.raises(InputError, match=r"model\.options is for your own class"):
        tiny("model.options={hidden: 3}")
    assert type(tiny("model.family=mine:FlaxMLP").model) is CustomConfig
    assert "base" not in tiny(RELU, "model.family=llama").to_yaml()


def test_options_reach_its_constructor_and_its_methods():
    shapes = step_of(FLAX, "model.options={hidden: 24}").state_shapes.params
    assert shapes["stack"]["block"]["mlp"]["first"]["kernel"].shape == (2, 32, 24)
    step = step_of("model.family=mine:Unchanged", "model.options={label: x, other: 1}")
    assert step.model.definition.bind(step.state_shapes.params).label == "x"


@pytest.mark.integration
def test_its_keys_are_known_without_importing_jax_and_a_stored_config_needs_no_class(tmp_path):
    script = f"""if True:
        import pathlib, sys
        from meshrun.configs import load_config
        config = load_config("quickstart", ["{RELU}", "model.rope_theta=500"])
        assert "jax" not in sys.modules
        pathlib.Path({str(tmp_path / "config.yaml")!r}).write_text(config.to_yaml().replace("relu_llama", "gone"))
    """
    subprocess.run([sys.executable, "-P", "-c", script], cwd=ROOT / "examples", check=True)
    model = load_config(tmp_path / "config.yaml").model
    assert (model.family, model.rope_theta) == ("gone:ReluLlama", 500)


@pytest.mark.integration
def test_plain_flax_layers_in_a_block_keep_the_mesh_and_mixed_precision():
    alone = step_of(FLAX, "model.layers=3")
    weights = random_weights(alone)
    spread = on_mesh("{stage: 2, fsdp: 2, tensor: 2}", FLAX, "model.layers=3")
    assert_trees_close(loss_and_gradients(spread, weights), loss_and_gradients(alone, weights), atol=1e-5)
    kernel = spread.state_shapes.params["stack"]["block"]["mlp"]["first"]["kernel"]
    assert kernel.sharding.shard_shape(kernel.shape) == (2, 32, 32)

    narrow = step_of(FLAX, "step={precision: bf16, scan: true}")
    assert np.isfinite(narrow.jitted(narrow.initialise(), packed_batch(narrow.config))[1]["loss"])


@pytest.mark.integration
def test_attention_of_its_own_gets_rows_in_order_and_samples_without_a_cache():
    keys = "model.family=mine:OwnAttention", "model.layers=1"
    alone = step_of(*keys)
    weights = random_weights(alone)
    spread = on_mesh("{context: 2}", *keys)
    assert_trees_close(loss_and_gradients(spread, weights), loss_and_gradients(alone, weights), atol=1e-5)

    params, text = jax.tree.map(lambda w: 3 * w, weights[0]), [5, 9, 200]
    logits = logits_function(alone, params)
    while len(text) < 10:
        text.append(int(logits(text)[-1].argmax()))
    assert generated(alone.model, params, text[:3], 7) == text[3:]


@pytest.mark.parametrize("keys", [["model.rope_theta=5"], [f"model.init_from={LLAMA}"]])
def test_a_module_that_fails_to_import_is_named_as_the_cause(keys, tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("import not_installed")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="broken:V cannot be imported: No module named 'not_installed'"):
        tiny("model.family=broken:V", *keys)


def test_a_stored_config_can_be_given_a_variant(tmp_path):
    (tmp_path / "config.yaml").write_text(tiny().to_yaml())
    assert load_config(tmp_path / "config.yaml", [RELU]).model.base == "llama"


@pytest.mark.integration
def test_the_example_starts_from_llama_and_trains_samples_plans_and_exports(tmp_path, capsys):
    assert len((ROOT / "examples/relu_llama.py").read_text().splitlines()) < 20
    (tmp_path / "mine.yaml").write_text("extends: quickstart\nmodel: {family: 'relu_llama:ReluLlama'}")
    keys = f"model.init_from={LLAMA}", "data={train: synthetic, seq_len: 8}", "run={dir: run, steps: 1}"
    config = load_config(tmp_path / "mine.yaml", [*keys, "optimizer.lr=0"])
    assert config.model.family == "relu_llama:ReluLlama"
    train(config)
    assert isinstance(sample("run", "\1", max_tokens=3), str)
    assert any("is counted as a llama" in note for note in plan(config, "h100:1")[0]["notes"])

    expected = np.load(LLAMA / "expected.npz")
    assert abs(logits_of(*opened("run"), expected["inputs"]) - expected["logits"]).max() > 0.01
    assert run(["export", "run", str(tmp_path / "out")]) == 0
    assert "as a plain llama" in capsys.readouterr().err
    assert_trees_equal(tensors(tmp_path / "out"), tensors(LLAMA))
    np.testing.assert_allclose(
        logits_of(*opened(tmp_path / "out"), expected["inputs"]), expected["logits"], atol=1e-4
    )


@pytest.mark.integration
def test_one_with_other_weights_takes_those_that_fit_and_is_not_exported(tmp_path, capsys):
    keys = FLAX, f"model.init_from={LLAMA}", "data={train: synthetic, seq_len: 8}", "run={dir: run, steps: 1}"
    state, _ = train(load_config("quickstart", [*keys, "optimizer.lr=0"]))
    np.testing.assert_array_equal(state.params["norm"]["scale"], tensors(LLAMA)["model.norm.weight"])
    said = capsys.readouterr().err
    assert "start at random: stack.block.mlp.first.bias" in said
    assert "has no use for these weights" in said
    assert run(["export", "run", str(tmp_path / "out")]) == 2
    assert "they differ in stack.block.mlp.down" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_weights_of_another_family_are_refused():
    with pytest.raises(InputError, match=r"subclasses llama, but .* is a qwen2\. Subclass that family"):
        load_config("quickstart", [RELU, f"model.init_from={REFERENCES / 'qwen2'}"])
