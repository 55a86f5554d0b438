"""Parameters and floating-point operations."""

from ..configs.model import ModelConfig


def parameters(model: ModelConfig) -> int:
    """Without the rows that pad the vocabulary."""
    tables = (1 if model.tie_embeddings else 2) * model.vocab * model.d_model
    return model.layers * (model.attention_weights + model.mlp_weights) + tables + model.vector_weights


def flops_per_token(model: ModelConfig, seq_len: int) -> float:
    """Matrix products, forward and backward. Causal attention counts as half, and recomputation not at all."""
    weights = (
        model.layers * (model.attention_weights + model.active_mlp_weights) + model.vocab * model.d_model
    )
    window = min(model.sliding_window or seq_len, seq_len)
    keys_seen = window - window**2 / (2 * seq_len)
    attention = model.layers * 2 * model.heads * model.head_dim * keys_seen
    return 6 * (weights + attention)
