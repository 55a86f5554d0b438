"""Tensors as multimodal and quantised checkpoints hold them. tests/hub compares the same with Transformers."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from meshrun.configs import InputError, load_config
from meshrun.models.definition import ModelDef
from meshrun.models.hub.read import HubWeights
from meshrun.models.hub.tensors import hub_tensors
from meshrun.models.trees import flat
from tests.support import REFERENCES, assert_trees_equal, opened, tensors

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
ONE = np.ones(1, np.float32)
WRAPPED = ["model.language_model.", "language_model.model.", "language_model."]


def settings_of(name):
    return json.loads((REFERENCES / name / "config.json").read_text())


def write(folder, settings, weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(
        {name: np.array(each, order="C") for name, each in weights.items()}, folder / "model.safetensors"
    )
    return folder


def definition_of(folder):
    return ModelDef(load_config("quickstart", {"model.init_from": folder}).model)


def assert_same_parts(folder, plain, indices=((),)):
    """Returns what was left out of the first."""
    definition = definition_of(folder)
    ours, expected = (HubWeights(str(each), definition, lambda _: True) for each in (folder, plain))
    for path, like in flat(definition.shapes).items():
        for place in np.ndindex(like.shape[: min(ours.stacked[path], expected.stacked[path])]):
            for index in (each[: like.ndim - len(place)] for each in indices):
                np.testing.assert_array_equal(
                    ours.part(path, place, index), expected.part(path, place)[index]
                )
    return ours.left_out


@pytest.mark.parametrize(
    ("name", "model_type", "prefix", "extra", "left_out"),
    [
        ("gemma3", "gemma3", WRAPPED[2], ["vision_tower.a", "vision_tower.b"], ["vision_tower (2)"]),
        (
            "gemma4",
            "gemma4",
            WRAPPED[0],
            ["model.audio_tower.a", *(f"{WRAPPED[0]}layers.{n}.self_attn.k_proj.weight" for n in (4, 5))],
            ["audio_tower (1)", "self_attn.k_proj (2)"],
        ),
        ("qwen3_5_moe", "qwen3_5_moe", WRAPPED[0], ["model.visual.a", "mtp.fc.a"], ["visual (1)", "mtp (1)"]),
        (
            "deepseek_v3",
            "kimi_k25",
            WRAPPED[1],
            ["mm_projector.a", *(f"{WRAPPED[1]}layers.3.{n}.weight" for n in ("eh_proj", "mlp.gate"))],
            ["layers.3 (2)", "mm_projector (1)"],
        ),
    ],
)
def test_the_text_model_opens_and_the_rest_is_counted(tmp_path, name, model_type, prefix, extra, left_out):
    text, head = settings_of(name), "language_model.lm_head." if prefix == WRAPPED[1] else "lm_head."
    settings = {
        "model_type": model_type,
        "text_config": text,
        "tie_word_embeddings": text["tie_word_embeddings"],
    }
    weights = {
        key.replace("model.", prefix, 1).replace("lm_head.", head): each
        for key, each in tensors(REFERENCES / name).items()
    }
    folder = write(tmp_path / "whole", settings, weights | dict.fromkeys(extra, ONE))
    assert assert_same_parts(folder, REFERENCES / name) == left_out
    for number, stranger in enumerate([f"{prefix}layers.0.adapter.weight", "model.norm.weight"]):
        folder = write(tmp_path / str(number), settings, weights | {stranger: ONE})
        with pytest.raises(InputError, match=r"adapter\.weight is not implemented|norm\.weight"):
            HubWeights(str(folder), definition_of(folder), lambda _: True)


@pytest.mark.integration
@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm4_moe"])
def test_fused_experts_read_as_separate_ones(tmp_path, name):
    weights = tensors(REFERENCES / name)
    for module in {key.partition(".experts.")[0] + ".experts" for key in weights if ".experts." in key}:
        count = sum(key.startswith(module) for key in weights) // 3
        gate, up, down = (
            np.stack([weights.pop(f"{module}.{n}.{each}_proj.weight") for n in range(count)])
            for each in ("gate", "up", "down")
        )
        weights |= {f"{module}.gate_up_proj": np.concatenate([gate, up], 1), f"{module}.down_proj": down}
    folder = write(tmp_path / "fused", settings_of(name), weights)
    assert_trees_equal(opened(folder)[1], opened(REFERENCES / name)[1])


def in_fp8(weights, block, suffix, exponents=False):
    """The files' tensors and what they mean. Every matrix in a layer is converted, but for routers."""
    rng, stored, meant = np.random.default_rng(0), dict(weights), dict(weights)
    for name, each in weights.items():
        if "_proj" in name and each.ndim > 1:
            rows, columns = (side or n for side, n in zip(block, each.shape[-2:], strict=True))
            grid = each[..., ::rows, ::columns].shape
            scales = rng.integers(120, 130, grid, np.uint8) if exponents else rng.random(grid, np.float32)
            factors = np.exp2(scales - np.float32(127)) if exponents else scales
            stored |= {name: (50 * each).astype(jnp.float8_e4m3fn), name + suffix: scales}
            factors = factors.repeat(rows, -2).repeat(columns, -1)[..., : each.shape[-2], : each.shape[-1]]
            meant[name] = stored[name].astype(np.float32) * factors
    return stored, meant


def compressed(strategy):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


BLOCKS = {"quant_method": "fp8", "weight_block_size": [5, 3]}
INDICES = [(), np.s_[1:2, 1:7, 2:5], np.s_[3:60, 0:40]]


@pytest.mark.parametrize(
    ("name", "quantization", "block", "suffix", "exponents"),
    [
        ("deepseek_v3", BLOCKS, (5, 3), "_scale_inv", False),
        ("gemma4-experts", BLOCKS, (5, 3), "_scale_inv", False),
        ("phi3", BLOCKS | {"scale_fmt": "ue8m0"}, (5, 3), "_scale_inv", True),
        ("phi3", compressed("channel"), (1, None), "_scale", False),
        ("phi3", compressed("tensor"), (None, None), "_scale", False),
    ],
)
def test_fp8_is_scaled_block_by_block(tmp_path, name, quantization, block, suffix, exponents):
    stored, meant = in_fp8(tensors(REFERENCES / name), block, suffix, exponents)
    stored["model.layers.0.self_attn.o_proj.input_scale"] = ONE
    folder = write(tmp_path / "fp8", settings_of(name) | {"quantization_config": quantization}, stored)
    plain = write(tmp_path / "plain", settings_of(name), meant)
    assert assert_same_parts(folder, plain, INDICES) == ["input_scale (1)"]


@pytest.mark.parametrize(
    ("quantization", "suffix", "message"),
    [
        (BLOCKS | {"weight_block_size": [4, 4]}, "_scale_inv", "weight_scale_inv is F32 .* does not fit"),
        (BLOCKS, "_factor", "is F8_E4M3, and has no scales"),
        (None, "_scale_inv", "is F8_E4M3, and has no scales"),
    ],
)
def test_fp8_without_fitting_scales_is_refused(tmp_path, quantization, suffix, message):
    stored, _ = in_fp8(tensors(REFERENCES / "phi3"), (5, 3), suffix)
    folder = write(tmp_path / "fp8", settings_of("phi3") | {"quantization_config": quantization}, stored)
    with pytest.raises(InputError, match=message):
        HubWeights(str(folder), definition_of(folder), lambda _: True)


def test_mxfp4_is_unpacked_also_onto_a_mesh(tmp_path):
    settings = settings_of("gpt_oss") | {"hidden_size": 96, "intermediate_size": 32}
    definition = definition_of(write(tmp_path / "shape", settings, {}))
    rng, stored, meant = np.random.default_rng(0), {}, {}
    for name, shape, *_ in hub_tensors(definition, flat(definition.shapes)):
        if not name.endswith("_proj"):
            stored[name] = meant[name] = rng.random(shape, np.float32)
            continue
        codes = rng.integers(0, 16, (shape[0], shape[2], shape[1] // 32, 32), np.uint8)
        scales = rng.integers(100, 140, codes.shape[:-1], np.uint8)
        stored |= {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": scales}
        meant[name] = (
            np.ldexp(FP4[codes], scales[..., None].astype(int) - 127).reshape(shape[0], -1, shape[1]).mT
        )
    folder = write(tmp_path / "mxfp4", settings | {"quantization_config": {"quant_method": "mxfp4"}}, stored)
    plain, mesh = write(tmp_path / "plain", settings, meant), "mesh={fsdp: 2, expert: 2, tensor: 2}"
    assert assert_same_parts(folder, plain, INDICES) == []
    assert_trees_equal(opened(folder, mesh)[1], opened(plain, mesh)[1])
