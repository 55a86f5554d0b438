"""Hugging Face folders as they come, and those that must be refused."""

import json
import shutil
from unittest.mock import Mock

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from meshrun.cli.main import run
from meshrun.configs import InputError, load_config
from meshrun.configs.hub.config_json import config_for_hub
from meshrun.corpus.tokenizer.files import find_tokenizer
from meshrun.models.hub import read
from tests.support import REFERENCES, assert_trees_equal, opened, tensors, tiny, write_chat_tokenizer


@pytest.fixture
def edited(tmp_path):
    def edit(name="llama", drop=(), weights=lambda same: same, **settings):
        config = json.loads((REFERENCES / name / "config.json").read_text()) | settings
        (tmp_path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop}))
        save_file(weights(tensors(REFERENCES / name)), tmp_path / "model.safetensors")
        return tmp_path

    return edit


def test_the_source_replaces_the_presets_shape_but_not_a_stated_one(edited, tmp_path):
    (file := tmp_path / "mine.yaml").write_text(
        f"extends: gpt2-124m\nmodel: {{init_from: {edited()}, dropout: 0.2}}"
    )
    config = load_config(file)
    assert (config.model.family, config.model.layers, config.model.dropout) == ("llama", 2, 0.2)
    with pytest.raises(InputError, match=r"model.layers=3, but .* has 2"):
        load_config(file, ["model.layers=3"])

    (stored := tmp_path / "stored.yaml").write_text(config.to_yaml())
    (tmp_path / "config.json").unlink()
    assert load_config(stored) == config


def test_rope_is_read_and_written_as_transformers_4_and_5_spell_it(edited):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 8192
    folder = edited(drop=["rope_parameters"], rope_theta=500_000, rope_scaling=scaling)
    theirs = config_for_hub(load_config("quickstart", {"model.init_from": folder}).model, 16)
    assert (theirs["rope_theta"], theirs["rope_scaling"]) == (500_000, scaling)
    assert theirs["rope_parameters"] == scaling | {"rope_theta": 500_000}


def test_a_decoder_that_was_saved_without_its_head_reads_as_the_whole(edited):
    def bare(weights):
        return {name.removeprefix("model."): array for name, array in weights.items()}

    folder = edited("gemma3", weights=bare, architectures=["Gemma3TextModel"])
    assert_trees_equal(opened(folder)[1], opened(REFERENCES / "gemma3")[1])


def test_older_names_and_buffers_read_as_the_new(edited):
    def older(weights):
        renamed = {
            k.replace("Norm.weight", "Norm.gamma").removeprefix("bert."): v for k, v in weights.items()
        }
        tied = {"cls.predictions.decoder.weight": weights["bert.embeddings.word_embeddings.weight"]}
        return renamed | tied | {"embeddings.position_ids": np.arange(12)}

    assert_trees_equal(opened(edited("bert", weights=older))[1], opened(REFERENCES / "bert")[1])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "model_type 'mamba' is not implemented"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"name": "deepseek_v3", "num_hidden_layers": 2}, r"tensor model\.layers\.2\..* is not implemented"),
        ({"weights": lambda all: all | {"vision_tower.weight": np.ones(1)}}, "tensor vision_tower.weight"),
        ({"name": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"name": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        ({"num_hidden_layers": 1}, r"tensor model\.layers\.1\..* is not implemented"),
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2"),
        ({"intermediate_size": 32}, r"has shape \(\d+, ?\d*\), but the config"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from"),
        ({"weights": lambda all: {k: v.astype(np.int8) for k, v in all.items()}}, "is I8"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(edited, changes, named):
    with pytest.raises(InputError, match=named):
        opened(edited(**changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: file.unlink(), "is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "is incomplete"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "is not a whole"),
    ],
)
def test_an_incomplete_download_names_the_file(tmp_path, spoil, message):
    shutil.copytree(REFERENCES / "llama-bf16", tmp_path, dirs_exist_ok=True)
    spoil(shard := max(tmp_path.glob("*.safetensors")))
    with pytest.raises(InputError, match=f"{shard.name} {message}"):
        opened(tmp_path)


def test_a_device_is_given_only_its_own_part_of_a_file(monkeypatch):
    sizes, make = [], jax.make_array_from_callback

    def watched(shape, sharding, shard):
        return make(
            shape, sharding, lambda index: (part := shard(index), sizes.append((part.size, shape)))[0]
        )

    monkeypatch.setattr(read.jax, "make_array_from_callback", watched)
    sharded = opened(REFERENCES / "mixtral", "mesh={fsdp: 2, expert: 2, tensor: 2}")[1]
    assert {np.prod(shape) // size for size, shape in sizes if len(shape) > 2} == {4, 8}
    assert_trees_equal(sharded, opened(REFERENCES / "mixtral", "mesh={data: 8}")[1])


def test_what_transformers_would_read_as_another_model_is_not_exported():
    assert config_for_hub(tiny("model.sliding_window=4").model, 16)["model_type"] == "mistral"
    with pytest.raises(InputError, match=r"gpt2 has no setting for model.kv_heads=2"):
        config_for_hub(tiny("model.family=gpt2").model, 16)


def test_an_export_keeps_named_templates_and_says_when_transformers_would_misread_it(edited, capsys):
    write_chat_tokenizer(source := edited("qwen2"))
    (source / "chat_template.jinja").write_text("{{ 'D' }}")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("T")
    assert run(["export", str(source), str(source / "out")]) == 0
    assert "Load it with PreTrainedTokenizerFast" in "".join(capsys.readouterr())
    settings = find_tokenizer(str(source / "out"), None).settings
    assert (settings["chat_template"], settings["chat_templates"]) == ("{{ 'D' }}", {"tool_use": "T"})


def test_an_export_overwrites_nothing(edited, capsys):
    assert run(["export", str(REFERENCES / "gpt2"), str(edited())]) == 2
    assert "is not empty" in capsys.readouterr().err


def test_an_export_that_was_cut_short_can_be_made_again(tmp_path, monkeypatch, capsys):
    command = ["export", str(REFERENCES / "gpt2"), str(tmp_path)]
    with monkeypatch.context() as patch:
        patch.setattr("meshrun.inference.exporting.export.SHARD_BYTES", 10_000)
        patch.setattr("meshrun.inference.exporting.export.write_json", Mock(side_effect=KeyboardInterrupt))
        assert run(command) == 1
    assert list(tmp_path.glob("model-00001-of-*"))
    (tmp_path / "notes.txt").write_text("mine")
    assert run(command) == 2
    assert "it holds notes.txt. Name a new folder" in capsys.readouterr().err
    (tmp_path / "notes.txt").unlink()
    assert run(command) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors"}
