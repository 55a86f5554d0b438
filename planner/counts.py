"""Parameters and floating-point operations."""

from ..configs.model import ModelConfig


def parameters(model: ModelConfig) -> int:
    """Without the rows that pad the vocabulary."""
    blocks = model.layers * (model.attention_weights + model.mlp_weights)
    return blocks + model.table_weights + model.vector_weights


def flops_per_token(model: ModelConfig, seq_len: int) -> float:
    """Matmuls, forward and backward. Causal attention counts as half, and recomputation not at all."""
    weights = model.layers * (model.attention_weights + model.active_mlp_weights) + model.outer_weights_used
    # Frozen weights get no gradient, and adapters are too small to count.
    return (4 if model.lora else 6) * weights + 6 * attention_matmuls(model, seq_len)


def attention_matmuls(model: ModelConfig, seq_len: int) -> float:
    """Multiplications for one token, forward."""
    windows = [min(window or seq_len, seq_len) for window in model.windows]
    keys_seen = sum(w - w**2 / (2 * seq_len) if model.causal else seq_len for w in windows)
    return 2 * model.heads * model.head_dim * keys_seen
