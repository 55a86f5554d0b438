"""Multimodal and quantised checkpoints that Transformers wrote, and our own models of the newer families there."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from meshrun.cli.main import run
from meshrun.configs.families import FAMILIES, family_of
from meshrun.configs.hub.config_json import config_for_hub, keys_from_hub
from meshrun.configs.hub.model_types import RELATIVES, WRAPPERS
from meshrun.models.hub.write import model_tensors
from meshrun.models.sharded import ShardedModel
from meshrun.sharding.layout import Layout
from tests.support import REFERENCES, logits_of, tiny

pytestmark = pytest.mark.hub

SCRIPT = "checkpoints_in_transformers.py"
BLOCKS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}


def text(name, *dropped, **more):
    settings = json.loads((REFERENCES / name / "config.json").read_text()) | more
    return {k: v for k, v in settings.items() if k not in ("model_type", "architectures", *dropped)}


def made(model_type, settings, **quantization):
    return {"model_type": model_type, "settings": settings, "quantization": quantization}


def wrapper(model_type, text_config, vision_config, **more):
    return made(
        model_type, {"text_config": text_config | {"pad_token_id": 0}, "vision_config": vision_config, **more}
    )


def fp8(rows, columns):
    return {"quant_method": "fp8", "weight_block_size": [rows, columns]}


PUBLISHED = {
    "gemma3": wrapper(
        "gemma3",
        text("gemma3", final_logit_softcapping=None),
        BLOCKS | {"image_size": 32},
        mm_tokens_per_image=4,
    ),
    "gemma4": wrapper("gemma4", text("gemma4"), BLOCKS | {"num_key_value_heads": 2}, audio_config=BLOCKS),
    "gemma4-untied": wrapper("gemma4", text("gemma4-experts"), None, tie_word_embeddings=False),
    "gemma4_unified": wrapper(
        "gemma4_unified",
        text("gemma4", "hidden_size_per_layer_input"),
        {"mm_embed_dim": 16, "output_proj_dims": 16},
        audio_config={},
    ),
    "qwen3_5-tied": wrapper("qwen3_5", text("qwen3_5"), QWEN_VISION, tie_word_embeddings=True),
    "qwen3_5_moe": wrapper("qwen3_5_moe", text("qwen3_5_moe"), QWEN_VISION),
    "kimi_k25": wrapper(
        "kimi_k25", text("deepseek_v3"), BLOCKS, projection_hidden_size=16, tie_word_embeddings=False
    ),
    "glm4_moe_lite": made(
        "glm4_moe_lite",
        text("deepseek_v3", "first_k_dense_replace", mlp_layer_types=["dense", "dense", "sparse"]),
    ),
    "deepseek_v3-fp8": made("deepseek_v3", text("deepseek_v3"), **fp8(2, 2)),
    "phi3-fp8": made("phi3", text("phi3"), **fp8(8, 4)),
    "gpt_oss-mxfp4": made(
        "gpt_oss", text("gpt_oss", hidden_size=64, intermediate_size=32), quant_method="mxfp4"
    ),
}
YARN = "model.rope_scaling={rope_type: yarn, factor: 4, original_max_position_embeddings: 8}"
LONGROPE = (
    "model.rope_scaling={rope_type: longrope, factor: 2, original_max_position_embeddings: 8, "
    "short_factor: [1, 1, 2, 2], long_factor: [2, 3, 4, 5]}"
)
ONLY_IN_5 = ("qwen3_5", "qwen3_5_moe", "gemma4")
IN_BOTH = ("deepseek_v3", "glm4_moe", "gpt_oss", "olmo3", "smollm3", "phi3")
FROM_SCRATCH = {family: [f"model.family={family}"] for family in (*ONLY_IN_5, *IN_BOTH)}
FROM_SCRATCH |= {
    f"{family}-stretched": [f"model.family={family}", LONGROPE if family == "phi3" else YARN]
    for family in ("qwen3_5", "gemma4", *IN_BOTH)
}
FROM_SCRATCH["gemma4-stretched"].append("model.rope_fraction=1")  # Transformers has no proportional YaRN.
OLDER = [name for name in FROM_SCRATCH if not name.startswith(ONLY_IN_5)]


def write_random_model(folder, keys):
    config = tiny("model={layers: 4, d_model: 32, heads: 4, vocab_size: 50}", *keys)
    ours, rng = (
        ShardedModel(config, Layout.of(config.mesh_on(1), jax.devices()[:1])),
        np.random.default_rng(0),
    )
    weights = jax.tree.map(
        lambda like: rng.normal(0, 0.4, like.shape).astype(np.float32), ours.definition.shapes
    )
    folder.mkdir()
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    (folder / "config.json").write_text(json.dumps(config_for_hub(config.model, 16) | ids))
    save_file(dict(model_tensors(ours.definition, weights)), folder / "model.safetensors", {"format": "pt"})
    return ours, weights


@pytest.fixture(scope="module")
def asked(tmp_path_factory, in_transformers):
    root = tmp_path_factory.mktemp("checkpoints")
    questions = {name: {"folder": str(root / f"theirs-{name}"), **each} for name, each in PUBLISHED.items()}
    originals = in_transformers(questions, SCRIPT)
    for name in PUBLISHED:
        run(["export", str(root / f"theirs-{name}"), str(root / f"export-{name}")])
    models = {name: write_random_model(root / name, keys) for name, keys in FROM_SCRATCH.items()}
    folders = [*(f"export-{name}" for name in PUBLISHED), *FROM_SCRATCH]
    newer = in_transformers({name: {"folder": str(root / name)} for name in folders}, SCRIPT)
    older = in_transformers({name: {"folder": str(root / name)} for name in OLDER}, SCRIPT, older=True)
    return root, originals, models, newer, older


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_export_of_a_published_kind_is_its_plain_text_model(asked, name):
    root, originals, _, newer, _ = asked
    original, exported = originals[name], newer[f"export-{name}"]
    assert original["odd_weights"] == exported["odd_weights"] == []
    np.testing.assert_allclose(exported["logits"], original["logits"], atol=1e-5)
    config = json.loads((root / f"export-{name}/config.json").read_text())
    assert not config.keys() & {"text_config", "vision_config", "quantization_config"}


@pytest.mark.parametrize("name", FROM_SCRATCH)
def test_a_model_with_our_defaults_computes_the_same_there(asked, name):
    _, _, models, *versions = asked
    answers = [version[name] for version in versions if name in version]
    assert [answer["odd_weights"] for answer in answers] == [[]] * len(answers)
    logits = logits_of(*models[name], np.array(answers[0]["inputs"]))
    for answer in answers:
        np.testing.assert_allclose(logits, answer["logits"], atol=1e-4)


def test_a_model_type_alone_gives_transformers_default_model(in_transformers, capsys):
    own = [FAMILIES[name].hub.model_type for name in (*ONLY_IN_5, *IN_BOTH)]
    types = {*own, *WRAPPERS, *RELATIVES} - {"kimi_k2"}  # Transformers knows it only within `kimi_k25`.
    questions = {name: {"model_type": name} for name in sorted(types)}
    questions["glm4_moe"]["head_dim"] = 128  # The default would rotate 21 elements of a head.
    for name, written in in_transformers(questions, "ids_in_transformers.py").items():
        short, full, empty = (
            family_of(keys).model_validate(keys).model_dump(exclude={"max_positions"})
            for keys in (keys_from_hub(each, name) for each in (*written, questions[name]))
        )
        assert short == full == empty, name
    assert "ignored" not in capsys.readouterr().err
