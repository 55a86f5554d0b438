"""Parameters and floating-point operations."""

from ..configs.model import ModelConfig


def parameters(model: ModelConfig) -> int:
    """Without the rows that pad the vocabulary."""
    return sum(layer.parameters for layer in model.layer_shapes) + model.table_weights + model.outer_vectors


def flops_per_token(model: ModelConfig, seq_len: int) -> float:
    """Matmuls, forward and backward. Causal attention counts as half, and recomputation not at all."""
    weights = sum(layer.active_weights for layer in model.layer_shapes) + model.outer_weights_used
    # Frozen weights get no gradient, and adapters are too small to count.
    return (4 if model.lora else 6) * weights + 6 * attention_matmuls(model, seq_len)


def attention_matmuls(model: ModelConfig, seq_len: int) -> float:
    """Multiplications for one token, forward."""
    return sum(layer.mixing.multiplications(seq_len, model.causal) for layer in model.layer_shapes)
