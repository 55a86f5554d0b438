"""The settings of published models' `config.json`, which must open with the published number of parameters."""

import json

import pytest

from meshrun.common.errors import InputError
from meshrun.configs import load_config
from meshrun.configs.families import family_of
from meshrun.configs.hub.config_json import keys_from_hub
from meshrun.planner.counts import parameters

ORIGINAL = "original_max_position_embeddings"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AUTO_MAP = {"auto_map": {"AutoConfig": "configuration.Config", "AutoModelForCausalLM": "modeling.Model"}}


def shape(layers, width, heads, kv_heads, mlp, vocab, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": vocab}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads} | more


def every(nth, layers, other="sliding_attention"):
    return {"layer_types": [other if (n + 1) % nth else "full_attention" for n in range(layers)]}


def yarn(factor, original, **more):
    return {"rope_scaling": {"type": "yarn", "factor": factor, ORIGINAL: original, **more}}


def wrapped(model_type, prefix, text, **more):
    outer = {"model_type": model_type, "architectures": [f"{prefix}ForConditionalGeneration"]}
    return outer | {"text_config": text, "vision_config": {"hidden_size": 1152}, "image_token_id": 7} | more


def routed(experts, per_token, width, dense, scale, shared=1, groups=(1, 1)):
    keys = {"n_routed_experts": experts, "num_experts_per_tok": per_token, "moe_intermediate_size": width}
    keys |= {"first_k_dense_replace": dense, "routed_scaling_factor": scale, "n_shared_experts": shared}
    return keys | {"n_group": groups[0], "topk_group": groups[1], "norm_topk_prob": True}


def deepseek(*sizes, **more):
    keys = {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], **AUTO_MAP}
    keys |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    keys |= {"aux_loss_alpha": 0.001, "seq_aux": True, "num_nextn_predict_layers": 1, "pretraining_tp": 1}
    return shape(*sizes) | keys | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64} | more


def glm(*sizes, **more):
    keys = {"model_type": "glm4_moe", "head_dim": 128, "partial_rotary_factor": 0.5, "attention_bias": True}
    return shape(*sizes) | keys | {"rope_scaling": None, "num_nextn_predict_layers": 1} | more


def gpt_oss(layers, experts):
    keys = {"model_type": "gpt_oss", "head_dim": 64, "num_local_experts": experts, "swiglu_limit": 7.0}
    keys |= {"experts_per_token": 4, "num_experts_per_tok": 4, "initial_context_length": 4096}
    keys |= {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
    keys |= {"router_aux_loss_coef": 0.9, "output_router_logits": False, "sliding_window": 128}
    rope = yarn(32.0, 4096, beta_fast=32.0, beta_slow=1.0, truncate=False)
    return shape(layers, 2880, 64, 8, 2880, 201_088) | keys | rope | every(2, layers)


def qwen3_5(layers, width, heads, kv_heads, mlp, linear_heads, experts=None, tied=False, outer=None, **more):
    kind, prefix = ("qwen3_5_moe", "Qwen3_5Moe") if experts else ("qwen3_5", "Qwen3_5")
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = shape(layers, width, heads, kv_heads, mlp, 248_320, model_type=f"{kind}_text", head_dim=256)
    text |= {"attn_output_gate": True, "full_attention_interval": 4, "mlp_only_layers": []}
    text |= {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
    text |= {"rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}}
    text |= {"linear_num_value_heads": linear_heads} | every(4, layers, "linear_attention") | more
    if experts:
        text |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], mlp)
        text |= {"num_experts": experts[0], "num_experts_per_tok": experts[1], "router_aux_loss_coef": 0.001}
        del text["intermediate_size"]
    return wrapped(kind, prefix, text, tie_word_embeddings=tied, vision_start_token_id=7, **outer or {})


def gemma3(**text):
    text |= {"model_type": "gemma3_text", "sliding_window": 1024}
    text |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    return wrapped("gemma3", "Gemma3", text, mm_tokens_per_image=256, boi_token_index=255_999)


def gemma4(layers, *sizes, period=6, shared=0, global_heads=None, kind=("gemma4", "Gemma4"), **more):
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    text = shape(layers, *sizes, 262_144, model_type=f"{kind[0]}_text", head_dim=256, global_head_dim=512)
    text |= {"rope_parameters": {"full_attention": full, "sliding_attention": {"rope_theta": 1e4}}}
    text |= {"num_kv_shared_layers": shared, "hidden_size_per_layer_input": 256 if shared else 0}
    text |= {"num_global_key_value_heads": global_heads, "attention_k_eq_v": bool(global_heads)}
    text |= dict.fromkeys(["num_experts", "top_k_experts", "expert_intermediate_size"])
    text |= {"use_bidirectional_attention": None if shared else "vision", "final_logit_softcapping": 30.0}
    text |= {"vocab_size_per_layer_input": 262_144} | every(period, layers) | more
    return wrapped(*kind, text, audio_config=None, eoa_token_index=7, vision_soft_tokens_per_image=280)


def phi(*sizes, longrope=False, **more):
    keys = (
        shape(*sizes, model_type="phi3", attention_bias=False, embd_pdrop=0.0, **{ORIGINAL: 4096}) | AUTO_MAP
    )
    if longrope:
        keys["rope_scaling"] = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
        keys |= {"max_position_embeddings": 131_072, "sliding_window": 262_144}
    return keys | more


MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
V3 = deepseek(61, 7168, 128, 128, 18432, 129_280) | routed(256, 8, 2048, 3, 2.5, groups=(8, 4))
V3 |= yarn(40, 4096, beta_fast=32, beta_slow=1, **MSCALE)
K2 = deepseek(61, 7168, 64, 64, 18432, 163_840, model_type="kimi_k2") | routed(384, 8, 2048, 1, 2.827)
K2 |= yarn(32.0, 4096, beta_fast=1.0, beta_slow=1.0, **MSCALE)
K25 = {"ignore_index": -100, "use_unified_vision_chunk": True, "video_placeholder": "<|video|>", **AUTO_MAP}
K25 = wrapped("kimi_k25", "KimiK25", K2, tie_word_embeddings=False, media_placeholder_token_id=7, **K25)
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
QWEN_YARN = yarn(4.0, 32_768) | {"use_sliding_window": False, "max_window_layers": 28}

# In billions, to the digits given, of the text model without its layers for further tokens.
PUBLISHED = {
    "DeepSeek-V3 and R1": ("671", V3 | {"quantization_config": FP8}),
    "DeepSeek-V3.1": ("671", V3 | {"quantization_config": FP8 | {"scale_fmt": "ue8m0"}}),
    "Moonlight": (
        "16",
        deepseek(27, 2048, 16, 16, 11264, 163_840, q_lora_rank=None) | routed(64, 6, 1408, 1, 2.446, 2),
    ),
    "Kimi K2": ("1026", K2 | {"quantization_config": FP8}),
    "Kimi K2.5, unquantised": ("1026", K25),
    # Their 355B counts the layer for further tokens, without its own embedding and head.
    "GLM-4.5 to 4.7": (
        "353",
        glm(92, 5120, 96, 8, 12288, 151_552, use_qk_norm=True) | routed(160, 8, 1536, 3, 2.5),
    ),
    "GLM-4.5-Air": ("107", glm(46, 4096, 96, 8, 10944, 151_552) | routed(128, 8, 1408, 1, 1.0)),
    "GLM-4.7-Flash": (
        "30",
        shape(47, 2048, 20, 20, 10240, 154_880, model_type="glm4_moe_lite", head_dim=64)
        | {"architectures": ["Glm4MoeLiteForCausalLM"]}
        | routed(64, 4, 1536, 1, 1.8),
    ),
    "gpt-oss-20b": ("20.91", gpt_oss(24, 32)),
    "gpt-oss-120b": ("116.83", gpt_oss(36, 128)),
    "Qwen3.5-4B": ("4", qwen3_5(32, 2560, 16, 4, 9216, 32, tied=True)),
    "Qwen3.5-35B-A3B-FP8": (
        "35",
        qwen3_5(40, 2048, 16, 2, 512, 32, (256, 8), outer={"quantization_config": FP8}),
    ),
    "Qwen3.5-397B-A17B": ("396", qwen3_5(60, 4096, 32, 2, 1024, 64, (512, 10))),
    "Qwen3.6-27B": (
        "27",
        qwen3_5(64, 5120, 24, 4, 17408, 48, output_gate_type="swish", partial_rotary_factor=0.25),
    ),
    "Gemma 3 4B": ("3.88", gemma3(hidden_size=2560, intermediate_size=10240, num_hidden_layers=34)),
    "Gemma 3 27B": (
        "27.0",
        gemma3(**shape(62, 5376, 32, 16, 21504, 262_208), head_dim=128, query_pre_attn_scalar=168),
    ),
    "Gemma 4 E2B": ("4.6", gemma4(35, 1536, 8, 1, 6144, period=5, shared=20, use_double_wide_mlp=True)),
    "Gemma 4 E4B": ("7.5", gemma4(42, 2560, 8, 2, 10240, shared=18)),
    "Gemma 4 12B": (
        "12",
        gemma4(48, 3840, 16, 8, 15360, global_heads=1, kind=("gemma4_unified", "Gemma4Unified")),
    ),
    "Gemma 4 26B-A4B": ("25.2", gemma4(30, 2816, 16, 8, 2112, global_heads=2, **GEMMA_EXPERTS)),
    "Gemma 4 31B": ("30.7", gemma4(60, 5376, 32, 16, 21504, global_heads=4)),
    "OLMo 3 7B": (
        "7.3",
        shape(32, 4096, 32, 32, 11008, 100_278, model_type="olmo3", rope_theta=500_000, **every(4, 32))
        | yarn(8.0, 8192, attention_factor=1.2079441541679836, beta_fast=32, beta_slow=1),
    ),
    "SmolLM3": (
        "3.08",
        shape(36, 2048, 16, 4, 11008, 128_256, model_type="smollm3", no_rope_layers=[1, 1, 1, 0] * 9)
        | {"no_rope_layer_interval": 4, "use_sliding_window": False, "pretraining_tp": 2, **every(1, 36)},
    ),
    "Phi-3-mini-4k": ("3.8", phi(32, 3072, 32, 32, 8192, 32_064, sliding_window=2047, rope_scaling=None)),
    "Phi-3.5-mini": ("3.8", phi(32, 3072, 32, 32, 8192, 32_064, longrope=True)),
    "Phi-4": ("14.7", phi(40, 5120, 40, 10, 17920, 100_352, sliding_window=None)),
    "Phi-4-mini": (
        "3.8",
        phi(
            32,
            3072,
            24,
            8,
            8192,
            200_064,
            longrope=True,
            partial_rotary_factor=0.75,
            tie_word_embeddings=True,
        )
        | {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False},
    ),
    "Qwen2.5-7B with YaRN": ("7.6", shape(28, 3584, 28, 4, 18944, 152_064, model_type="qwen2") | QWEN_YARN),
    "Qwen3-8B with YaRN": ("8.2", shape(36, 4096, 32, 8, 12288, 151_936, model_type="qwen3") | QWEN_YARN),
}


def opened(config, where="folder"):
    keys = keys_from_hub(config, where)
    return family_of(keys).model_validate(keys)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_has_its_size_and_no_key_but_auto_map_is_ignored(name, capsys):
    billions, config = PUBLISHED[name]
    digits = len(billions.partition(".")[2])
    assert f"{parameters(opened(config, name)) / 1e9:.{digits}f}" == billions
    assert capsys.readouterr().err.rpartition(": ")[2] == ("auto_map.\n" if "auto_map" in config else "")


def test_a_sparse_text_config_is_filled_from_the_defaults(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 4}
    (tmp_path / "config.json").write_text(json.dumps(wrapped("gemma3", "Gemma3", text)))
    model = load_config("quickstart", {"model.init_from": tmp_path}).model
    assert (model.family, model.d_model, model.head_dim, model.vocab) == ("gemma3", 8, 256, 262_208)


def test_yarn_opens_and_can_be_switched_off(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED["Qwen2.5-7B with YaRN"][1]))
    source = f"model.init_from={tmp_path}"
    assert load_config("quickstart", [source]).model.rope_scaling.factor == 4
    assert load_config("quickstart", [source, "model.rope_scaling=null"]).model.rope_scaling is None


@pytest.mark.parametrize(
    ("model_type", "outer", "tied"),
    [("qwen3_5", {}, False), ("qwen3_5", {"tie_word_embeddings": True}, True), ("gemma4", {}, True)],
)
def test_the_wrapper_decides_whether_the_head_is_tied(model_type, outer, tied):
    config = {"model_type": model_type, "text_config": {"tie_word_embeddings": not tied}} | outer
    assert opened(config).tie_embeddings == tied


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "by gptq"),
        ({"quantization_config": {"quant_method": "awq"}}, "by awq"),
        ({"quantization_config": {"load_in_4bit": True}}, "by bitsandbytes"),
        ({"quantization_config": FP8 | {"weight_block_size": [0, 128]}}, r"blocks of \[0, 128\]"),
        ({"quantization_config": "fp8"}, "quantization_config='fp8'"),
        ({"text_config": K2 | {"quantization_config": compressed(type="int", num_bits=4)}}, "to int4"),
        ({"text_config": K2 | {"scoring_func": "softmax"}}, "scoring_func='softmax'"),
        ({"text_config": K2 | {"mlp_layer_types": ["sparse", "dense"]}}, "mlp_layer_types"),
        ({"text_config": {"model_type": "mamba"}}, "model_type 'mamba'"),
        ({"text_config": "text.json"}, "text_config='text.json'"),
        ({"architectures": ["KimiK25ForSequenceClassification"]}, "ForSequenceClassification"),
        (yarn(2, 64), "rope_scaling="),
        ({"hidden_size": 8}, "hidden_size=8"),
    ],
)
def test_what_a_wrapper_holds_is_refused_by_name(changes, named):
    with pytest.raises(InputError, match=named):
        opened(K25 | changes)


def test_a_wrapper_may_repeat_its_text_models_keys():
    assert opened(K25 | {"hidden_size": 7168, "vocab_size": 163_840}) == opened(K25) == opened(K2)


def test_one_rotation_for_both_types_of_layer_opens_unless_it_is_scaled():
    model = opened({"model_type": "olmo3", "rope_parameters": {"rope_type": "default", "rope_theta": 9}})
    assert (model.rope_theta, model.local_rope_theta) == (9, 9)
    with pytest.raises(InputError, match="of type yarn for full_attention and sliding_attention"):
        opened({"model_type": "olmo3", "rope_parameters": {"rope_type": "yarn", "factor": 8}})
