"""What one layer holds and computes. Parameters, FLOPs and memory are all counted from this."""

from dataclasses import dataclass
from typing import NamedTuple, Self


class Projections(NamedTuple):
    """Transformers' names for a block's matrices. Those that share a name are fused there."""

    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    out: str = "self_attn.o_proj"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"

    @classmethod
    def of_mlp(cls, module: str) -> Self:
        return cls(gate=f"{module}.gate_proj", up=f"{module}.up_proj", down=f"{module}.down_proj")


class Matrix(NamedTuple):
    name: str
    inputs: int
    outputs: int
    experts: int = 0
    """How many there are, if a router chooses among them."""
    used: int = 1
    """How many of them a token meets."""

    @property
    def weights(self) -> int:
        return (self.experts or 1) * self.inputs * self.outputs

    @property
    def active_weights(self) -> int:
        return self.used * self.inputs * self.outputs


@dataclass(frozen=True)
class Part:
    matrices: tuple[Matrix, ...] = ()
    vectors: int = 0
    """Parameters that no matmul uses."""

    def __add__(self, other: "Part") -> "Part":
        return Part(self.matrices + other.matrices, self.vectors + other.vectors)

    @property
    def weights(self) -> int:
        return sum(matrix.weights for matrix in self.matrices)

    @property
    def active_weights(self) -> int:
        return sum(matrix.active_weights for matrix in self.matrices)


class Heads(NamedTuple):
    """Softmax attention, as its kernel sees it."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None
    cap: float | None = None
    sinks: bool = False

    def multiplications(self, seq_len: int, causal: bool) -> float:
        """For one token, forward."""
        reach = min(self.window or seq_len, seq_len)
        keys_seen = reach - reach**2 / (2 * seq_len) if causal else seq_len
        return self.heads * (self.key_dim + self.value_dim) * keys_seen


class Recurrence(NamedTuple):
    """Linear attention, with a state of `key_dim x value_dim` for each head."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    def multiplications(self, seq_len: int, causal: bool) -> float:
        """A token reads the state with its key, writes to it, and reads it with its query."""
        return 3 * self.heads * self.key_dim * self.value_dim


class LayerShape(NamedTuple):
    attention: Part
    mlp: Part
    mixing: Heads | Recurrence

    @property
    def parameters(self) -> int:
        return sum(part.weights + part.vectors for part in (self.attention, self.mlp))

    @property
    def active_weights(self) -> int:
        return self.attention.active_weights + self.mlp.active_weights
