"""A layer's shape as the planner needs it: its weights by kind, and how many numbers it has for each token."""

from typing import NamedTuple, Self

from ..configs.model import ModelConfig
from ..configs.model.layers import Heads, LayerShape, Matrix, Recurrence
from ..configs.model.lora import LoraConfig

# Of the delta rule's chunks, and the multiplications for each token and head that invert a chunk's system.
CHUNK, _INVERSION = 64, 1280


class Layer(NamedTuple):
    mixing: Heads | Recurrence
    attention_weights: int
    dense_weights: int
    """Of the MLP, with any router and shared expert."""
    expert_weights: int
    used_expert_weights: int
    trained: int
    """Its adapters' weights, or else all."""
    projected: int
    """The results of attention's matmuls, but for the last."""
    hidden: float
    """Of all that `dense_weights` counts."""
    experts_per_token: int
    expert_width: float

    @classmethod
    def of(cls, shape: LayerShape, model: ModelConfig) -> Self:
        routed = [matrix for matrix in shape.mlp.matrices if matrix.experts]
        dense = [matrix for matrix in shape.mlp.matrices if not matrix.experts]

        def hidden(matrices: list[Matrix]) -> float:
            """Each has the stream on one side, and a hidden layer is shared by two matrices, or three if gated."""
            return sum(each.inputs + each.outputs - model.d_model for each in matrices) / (
                2 + model.gated_mlp
            )

        return cls(
            shape.mixing,
            attention_weights=shape.attention.weights,
            dense_weights=sum(matrix.weights for matrix in dense),
            expert_weights=sum(matrix.weights for matrix in routed),
            used_expert_weights=sum(matrix.active_weights for matrix in routed),
            trained=_adapter_weights(shape, model.lora)
            if model.lora
            else shape.attention.weights + shape.mlp.weights,
            projected=sum(matrix.outputs for matrix in shape.attention.matrices) - model.d_model,
            hidden=hidden(dense),
            experts_per_token=routed[0].used if routed else 0,
            expert_width=hidden(routed),
        )

    @property
    def weights(self) -> int:
        return self.attention_weights + self.dense_weights + self.expert_weights

    @property
    def expert_hidden(self) -> float:
        return self.experts_per_token * self.expert_width

    @property
    def mixed(self) -> int:
        """What attention or the recurrence gives back."""
        return self.mixing.heads * self.mixing.value_dim

    @property
    def mixer_inputs(self) -> int:
        """Queries, keys and values."""
        mixing = self.mixing
        if isinstance(mixing, Heads):
            return mixing.heads * mixing.key_dim + self.keys_and_values
        return 2 * mixing.key_heads * mixing.key_dim + self.mixed

    @property
    def keys_and_values(self) -> int:
        """Those that every later token of the row reads. A recurrence has none."""
        mixing = self.mixing
        return mixing.kv_heads * (mixing.key_dim + mixing.value_dim) if isinstance(mixing, Heads) else 0

    @property
    def state_bytes(self) -> float:
        """What a recurrence keeps in float32 for its backward pass: each chunk's state and inverse."""
        if isinstance(mixing := self.mixing, Heads):
            return 0
        return mixing.heads * (4 * mixing.key_dim * mixing.value_dim / CHUNK + 4 * CHUNK + 35)


class ChunkedRule(NamedTuple):
    """The delta rule's multiplications for each token as it runs, which are more than the recurrent form's."""

    forward: int
    backward: int
    states_alone: int
    """The forward pass without its result."""

    @classmethod
    def of(cls, shape: Recurrence) -> Self:
        state, values = shape.heads * shape.key_dim * shape.value_dim, shape.heads * CHUNK * shape.value_dim
        keys, inversion = shape.key_heads * CHUNK * shape.key_dim, shape.heads * _INVERSION
        return cls(
            forward=3 * state + 2 * values + 2 * keys + inversion,
            backward=7 * state + 5 * values + 6 * keys,
            states_alone=2 * state + values + keys + inversion,
        )


def _adapter_weights(shape: LayerShape, lora: LoraConfig) -> int:
    return lora.rank * sum(
        (matrix.experts or 1) * (matrix.inputs + matrix.outputs)
        for part in ("attention", "mlp")
        for matrix in getattr(shape, part).matrices
        if lora.adapts(matrix, part)
    )
