"""Parameters and floating-point operations."""

from ..configs import RunConfig
from ..configs.model import ModelConfig


def parameters(model: ModelConfig) -> int:
    """Without the rows that pad the vocabulary."""
    return sum(layer.parameters for layer in model.layer_shapes) + model.table_weights + model.outer_vectors


def flops_per_token(model: ModelConfig, seq_len: int) -> float:
    """Matmuls, forward and backward. Causal attention counts as half, and recomputation not at all."""
    weights = sum(layer.active_weights for layer in model.layer_shapes) + model.outer_weights_used
    # Frozen weights get no gradient, and adapters are too small to count.
    return (4 if model.lora else 6) * weights + 6 * attention_matmuls(model, seq_len)


def forward_flops(model: ModelConfig, seq_len: int) -> float:
    """For one token."""
    weights = sum(layer.active_weights for layer in model.layer_shapes) + model.outer_weights_used
    return 2 * (weights + attention_matmuls(model, seq_len))


def flops_per_step(config: RunConfig, teacher: ModelConfig | None = None) -> float:
    """With the forward pass of a reference or teacher, and without sampling. Padding counts as tokens."""
    model, length, unscored = config.model, config.data.seq_len, 1 - scored_share(config)
    flops = flops_per_token(model, length) - (4 if model.lora else 6) * unscored * model.outer_weights_used
    for frozen in filter(None, (model if has_reference(config) else None, teacher)):
        flops += forward_flops(frozen, length) - 2 * unscored * frozen.outer_weights_used
    return flops * step_tokens(config) * config.task.updates


def step_tokens(config: RunConfig) -> int:
    """A row of DPO is a pair."""
    return config.data.tokens_per_step * (2 if config.task.name == "dpo" else 1)


def has_reference(config: RunConfig) -> bool:
    task = config.task
    return task.name == "dpo" or bool(task.rewards and task.beta)


def scored_share(config: RunConfig) -> float:
    """Of a row's tokens, those that reach the head."""
    return config.completion_tokens / config.data.seq_len if config.task.on_policy else 1


def attention_matmuls(model: ModelConfig, seq_len: int) -> float:
    """Multiplications for one token, forward."""
    return sum(layer.mixing.multiplications(seq_len, model.causal) for layer in model.layer_shapes)
