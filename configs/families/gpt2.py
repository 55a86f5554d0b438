from typing import Self

from ..model import ModelConfig
from ..section import Size


class GPT2Config(ModelConfig):
    """LayerNorm, learned positions, biases and GELU."""

    family: str = "gpt2"
    tie_embeddings: bool = True
    """Whether the head reuses the embedding."""
    max_positions: Size | None = None
    """Rows of the position table. Defaults to `data.seq_len`."""

    def for_length(self, seq_len: int) -> Self:
        return self if self.max_positions else self.model_copy(update={"max_positions": seq_len})

    @property
    def longest_row(self) -> int:
        assert self.max_positions is not None, "for_length sets it"
        return self.max_positions

    @property
    def gated_mlp(self) -> bool:
        return False

    @property
    def vector_weights(self) -> int:
        norms = 2 * (2 * self.layers + 1) * self.d_model
        biases = self.head_dim * (self.heads + 2 * self.kv_heads) + self.mlp_dim + 2 * self.d_model
        return norms + self.layers * biases + self.longest_row * self.d_model
