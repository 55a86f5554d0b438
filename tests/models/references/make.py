"""Writes the reference outputs beside this file. Run it in an environment with torch and transformers."""

from pathlib import Path

import numpy as np
import torch
import transformers

VOCAB = 50
MODELS = {
    "llama": transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        rms_norm_eps=1e-3,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    ),
    "mixtral": transformers.MixtralConfig(
        vocab_size=VOCAB,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        sliding_window=5,
        rms_norm_eps=1e-3,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    ),
    "gpt2": transformers.GPT2Config(
        vocab_size=VOCAB, n_embd=16, n_inner=24, n_layer=2, n_head=4, n_positions=12, layer_norm_epsilon=1e-3
    ),
}

for name, config in MODELS.items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        # Biases start at 0 and scales at 1, where a wrong use of either would not show.
        for weight in model.parameters():
            weight.add_(0.3 * torch.randn_like(weight))
    tokens = torch.randint(VOCAB, (2, 12))
    output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    arrays = {"tokens": tokens, "logits": output.logits, "loss": output.loss}
    for key, weight in model.named_parameters():
        arrays |= {f"weight/{key}": weight, f"gradient/{key}": weight.grad}
    np.savez(Path(__file__).with_name(f"{name}.npz"), **{k: v.detach().numpy() for k, v in arrays.items()})
