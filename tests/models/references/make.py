"""Writes a tiny model of each family, with every option on, and what Transformers computes with it.

Run it with the interpreter that `make test-hub` builds: .venv/torch/bin/python tests/models/references/make.py
"""

import shutil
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


MODELS = {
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
WITH_GRADIENTS = ("llama", "gpt2", "mixtral", "gemma2")

for name, (kind, settings) in MODELS.items():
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
    inputs = torch.randn(2, 3, 8, 8) if name == "vit" else torch.randint(1, 50, (2, 12))
    output = model(inputs, labels=inputs if name in WITH_GRADIENTS else None)
    (model.bfloat16() if narrow else model).save_pretrained(folder, max_shard_size="5KB" if narrow else "1GB")
    expected = {"inputs": inputs, "logits": output.logits}
    if name in WITH_GRADIENTS:
        output.loss.backward()
        expected["loss"] = output.loss
        for weight in model.parameters():
            weight.data = weight.grad
        model.save_pretrained(folder / "gradients")
    np.savez(folder / "expected.npz", **{key: value.detach().numpy() for key, value in expected.items()})
