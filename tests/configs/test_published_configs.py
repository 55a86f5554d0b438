"""`config.json` as Transformers and the tools around it write it."""

import pytest

from meshrun.common.errors import InputError
from meshrun.configs.families import family_of
from meshrun.configs.hub.config_json import keys_from_hub

SHAPE = {"num_hidden_layers": 2, "hidden_size": 48, "num_attention_heads": 12, "intermediate_size": 64}


def opened(model_type="llama", **settings):
    shape = SHAPE | {"num_key_value_heads": 12}
    shape = {"n_layer": 2, "n_embd": 48, "n_head": 12} if model_type == "gpt2" else shape
    keys = keys_from_hub({"model_type": model_type} | shape | settings, "folder")
    return family_of(keys).model_validate(keys)


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        ({"model_type": "gpt2", "n_inner": None}, "mlp_dim", 192),
        ({"model_type": "gpt2", "num_attention_heads": 6}, "heads", 6),
        ({"model_type": "mixtral", "head_dim": None}, "head_dim", 4),
        ({"model_type": "mixtral", "rope_theta": None}, "rope_theta", 1e6),
        ({"model_type": "mixtral", "num_experts": 4}, "experts", 4),
        ({"model_type": "mistral", "num_key_value_heads": None}, "kv_heads", 12),
        ({"model_type": "mistral", "sliding_window": None}, "sliding_window", None),
        ({"model_type": "gemma2", "final_logit_softcapping": None}, "logit_cap", None),
        ({"model_type": "vit", "image_size": [32, 32]}, "image_size", 32),
        ({"attention_bias": None}, "attention_bias", False),
        ({}, "vocab_size", 32_000),
        (
            {"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_labels": 3},
            "labels",
            ("LABEL_0", "LABEL_1", "LABEL_2"),
        ),
    ],
)
def test_null_missing_and_renamed_keys_mean_what_they_do_in_transformers(settings, key, value):
    assert getattr(opened(**settings), key) == value


def test_scaling_that_was_added_to_a_newer_file_is_used():
    newer = {"rope_type": "default", "rope_theta": 500}
    model = opened(
        rope_parameters=newer, rope_scaling={"type": "llama3", "factor": 2}, max_position_embeddings=64
    )
    scaling = model.rope_scaling
    assert (model.rope_theta, scaling.factor, scaling.original_max_position_embeddings) == (500, 2, 64)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"num_beams": 1, "length_penalty": 1.0, "num_return_sequences": 1, "typical_p": 1.0}),
        ("llama", {"architectures": ["LLaMAForCausalLM"], "max_sequence_length": 2048, "is_decoder": True}),
        ("llama", {"architectures": ["FSDPLlamaForCausalLM"], "layer_types": ["full_attention"] * 2}),
        ("llama", {"use_sliding_window": False, "sliding_window": 8, "max_window_layers": 2}),
        ("mistral", {"layer_types": ["sliding_attention"] * 2, "unsloth_fixed": True}),
        ("qwen2", {"attention_bias": True, "use_mrope": False}),
        ("qwen3", {"architectures": ["Qwen3Model"], "use_qk_norm": True}),
        ("gpt2", {"n_special": 0, "predict_special_tokens": True, "n_ctx": 1024}),
        ("bert", {"directionality": "bidi", "embedding_size": 48, "problem_type": "regression"}),
        ("bert", {"sentence_transformers": {"activation_fn": "Identity"}}),
    ],
)
def test_redundant_keys_change_nothing(model_type, settings, capsys):
    assert opened(model_type, **settings) == opened(model_type)
    assert capsys.readouterr().err == ""


def test_a_strangers_note_is_named_once(capsys):
    assert opened(trained_by="us", license="mit") == opened(trained_by="us", license="mit") == opened()
    assert capsys.readouterr().err.count("trained_by, license") == 1


@pytest.mark.parametrize(
    ("model_type", "key", "value"),
    [
        ("llama", "layer_types", ["full_attention", "sliding_attention"]),
        ("llama", "sliding_window", 8),
        ("llama", "rope_interleaved", True),
        ("llama", "is_causal", False),
        ("llama", "use_qk_norm", True),
        ("llama", "output_multiplier", 0.5),
        ("llama", "scale_emb", 12),
        ("mistral", "layer_types", ["full_attention"] * 2),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("bert", "is_decoder", True),
        ("bert", "embedding_size", 16),
        ("bert", "pruned_heads", {"0": [1]}),
        ("vit", "image_size", [32, 64]),
        ("llama", "intermediate_size", "wide"),
        ("llama", "rms_norm_eps", None),
        ("gemma3_text", "num_hidden_layers", "2"),
    ],
)
def test_a_key_that_may_change_the_mathematics_is_refused_by_its_own_name(model_type, key, value):
    with pytest.raises(InputError, match=f"^folder: {key}="):
        opened(model_type, **{key: value})
