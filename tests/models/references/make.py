"""Writes a tiny model of each family, with every option on, and what Transformers computes with it.

Run it with the interpreter that `make test-hub` builds:
    .venv/torch/bin/python tests/models/references/make.py [NAME...]
"""

import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf

BLOCKS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = BLOCKS | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 1e-3}
BERT = BLOCKS | {
    "vocab_size": 50,
    "max_position_embeddings": 12,
    "type_vocab_size": 3,
    "layer_norm_eps": 1e-3,
}
CLASSES = {"id2label": dict(enumerate(["cat", "dog", "7"]))}
GEMMA = LLAMA | {
    "sliding_window": 5,
    "query_pre_attn_scalar": 3,
    "final_logit_softcapping": 2.0,
    "attention_bias": True,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def rope(rope_type="default", rope_theta=500.0, **more):
    return {"rope_type": rope_type, "rope_theta": rope_theta, **more}


YARN = {"factor": 4.0, "original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.1}
NO_PADDING = {"pad_token_id": None, "eos_token_id": None}
# Two repeats of a pattern with two like layers in it, and one layer more.
QWEN3_5 = LLAMA | {
    "num_hidden_layers": 7,
    "layer_types": [*["linear_attention", "linear_attention", "full_attention"] * 2, "linear_attention"],
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 6,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": rope(partial_rotary_factor=0.5, mrope_section=[1, 1, 0], mrope_interleaved=True),
}
GEMMA4 = LLAMA | {
    "sliding_window": 5,
    "final_logit_softcapping": 2.0,
    "attention_bias": True,
    "global_head_dim": 12,
    "rope_parameters": {
        "full_attention": rope("proportional", partial_rotary_factor=0.5, factor=2.0),
        "sliding_attention": rope(rope_theta=20.0),
    },
    **NO_PADDING,
}
BALANCED = LLAMA | {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 4,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "attention_bias": True,
}
LATENT = {key: value for key, value in BALANCED.items() if key != "head_dim"} | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
MODELS = {
    "qwen3_5": (hf.Qwen3_5ForCausalLM, QWEN3_5),
    "qwen3_5_moe": (
        hf.Qwen3_5MoeForCausalLM,
        QWEN3_5
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "num_experts": 4}
        | {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12},
    ),
    "gemma4": (
        hf.Gemma4ForCausalLM,
        GEMMA4
        | {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 50},
    ),
    "gemma4-experts": (
        hf.Gemma4ForCausalLM,
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    ),
    "deepseek_v3": (
        hf.DeepseekV3ForCausalLM,
        LATENT | {"q_lora_rank": 12, "rope_parameters": rope("yarn", **YARN, mscale=0.7, mscale_all_dim=1.3)},
    ),
    "deepseek_v3-plain": (
        hf.DeepseekV3ForCausalLM,
        LATENT
        | {
            "q_lora_rank": None,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "n_group": 1,
            "topk_group": 1,
        }
        | {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    ),
    "glm4_moe": (
        hf.Glm4MoeForCausalLM,
        BALANCED | {"use_qk_norm": True, "rope_parameters": rope("yarn", **YARN)},
    ),
    "gpt_oss": (
        hf.GptOssForCausalLM,
        LLAMA
        | {"intermediate_size": 12, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5}
        | {"swiglu_limit": 1.0, "swiglu_alpha": 1.3, "rope_parameters": rope("yarn", **YARN, truncate=False)},
    ),
    "olmo3": (
        hf.Olmo3ForCausalLM,
        LLAMA
        | NO_PADDING
        | {
            "attention_bias": True,
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
        }
        | {
            "rope_parameters": {
                "full_attention": rope("yarn", **YARN, attention_factor=1.2),
                "sliding_attention": rope(rope_theta=20.0),
            }
        },
    ),
    "smollm3": (
        hf.SmolLM3ForCausalLM,
        LLAMA | WINDOW | NO_PADDING | {"no_rope_layer_interval": 2, "attention_bias": True, "mlp_bias": True},
    ),
    # Its greedy text starts within the original length and outgrows it.
    "phi3": (
        hf.Phi3ForCausalLM,
        LLAMA
        | NO_PADDING
        | {
            "hidden_size": 32,
            "sliding_window": 7,
            "max_position_embeddings": 32,
            "original_max_position_embeddings": 8,
        }
        | {
            "rope_parameters": rope(
                "longrope",
                partial_rotary_factor=0.75,
                short_factor=[1.0, 1.2, 1.5],
                long_factor=[2.0, 3.0, 9.0],
            )
        },
    ),
    "llama": (
        hf.LlamaForCausalLM,
        LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_parameters": rope("llama3", **LLAMA3)},
    ),
    "llama-bf16": (
        hf.LlamaForCausalLM,
        LLAMA | {"tie_word_embeddings": True, "rope_parameters": rope("linear", factor=4.0)},
    ),
    "mistral": (hf.MistralForCausalLM, LLAMA | {"sliding_window": 5}),
    "qwen2": (hf.Qwen2ForCausalLM, LLAMA | WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True}),
    "qwen3": (hf.Qwen3ForCausalLM, LLAMA | WINDOW | {"max_window_layers": 1, "attention_bias": True}),
    "gemma2": (hf.Gemma2ForCausalLM, GEMMA | {"attn_logit_softcapping": 1.5, "rope_parameters": rope()}),
    "gemma3": (
        hf.Gemma3ForCausalLM,
        GEMMA
        | {
            "layer_types": ["full_attention", "sliding_attention"],
            "rope_parameters": {
                "full_attention": rope("linear", factor=4.0),
                "sliding_attention": rope(rope_theta=20.0),
            },
        },
    ),
    "mixtral": (hf.MixtralForCausalLM, LLAMA | {"num_local_experts": 4, "sliding_window": 5}),
    "qwen3_moe": (
        hf.Qwen3MoeForCausalLM,
        LLAMA
        | WINDOW
        | {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "attention_bias": True},
    ),
    "gpt2": (
        hf.GPT2LMHeadModel,
        {
            "vocab_size": 50,
            "n_embd": 16,
            "n_inner": 24,
            "n_layer": 2,
            "n_head": 4,
            "n_positions": 12,
            "layer_norm_epsilon": 1e-3,
        },
    ),
    "bert": (hf.BertForMaskedLM, BERT),
    "bert-classifier": (hf.BertForSequenceClassification, BERT | CLASSES),
    "vit": (
        hf.ViTForImageClassification,
        BLOCKS | CLASSES | {"image_size": 8, "patch_size": 4, "layer_norm_eps": 1e-3},
    ),
}
WITH_GRADIENTS = (
    *("llama", "gpt2", "mixtral", "gemma2", "qwen3_5", "qwen3_5_moe", "gemma4", "gemma4-experts"),
    *("deepseek_v3", "glm4_moe", "gpt_oss", "olmo3", "smollm3", "phi3"),
)

for name in sys.argv[1:] or MODELS:
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    folder = Path(__file__).parent / name
    shutil.rmtree(folder, ignore_errors=True)
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    narrow = name.endswith("bf16")
    with torch.no_grad():
        # Biases start at 0 and scales at 1, where a wrong use of either would not show.
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
            weight.copy_(weight.bfloat16() if narrow else weight)
        state = [
            each for key, each in model.named_buffers() if key.endswith(("correction_bias", "layer_scalar"))
        ]
        for buffer in state:
            buffer.add_(0.2 * torch.randn_like(buffer))
        # A delta net starts by forgetting within a token or two, which would hide its state.
        for key, weight in model.named_parameters():
            if key.endswith("A_log"):
                weight.copy_(torch.linspace(-4, 0, len(weight)))
    inputs = torch.randn(2, 3, 8, 8) if name == "vit" else torch.randint(1, 50, (2, 12))
    output = model(inputs, labels=inputs if name in WITH_GRADIENTS else None)
    (model.bfloat16() if narrow else model).save_pretrained(folder, max_shard_size="5KB" if narrow else "1GB")
    expected = {"inputs": inputs, "logits": output.logits}
    if model.can_generate() and not narrow:
        greedy = inputs[:1, :5]
        while greedy.shape[1] < 12:
            greedy = torch.cat([greedy, model(greedy).logits[:, -1:].argmax(-1)], 1)
        expected["greedy"] = greedy[0]
    if name in WITH_GRADIENTS:
        output.loss.backward()
        expected["loss"] = output.loss
        for weight in model.parameters():
            weight.data = weight.grad
        for buffer in state:
            buffer.zero_()
        model.save_pretrained(folder / "gradients")
    np.savez(folder / "expected.npz", **{key: value.detach().numpy() for key, value in expected.items()})
