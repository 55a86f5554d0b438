from typing import Self

from pydantic import model_validator

from ..model import ModelConfig
from ..section import Positive


class LlamaConfig(ModelConfig):
    """RMSNorm, rotary positions, grouped-query attention and SwiGLU."""

    family: str = "llama"
    rope_theta: Positive = 10_000.0
    """Base of the rotary frequencies."""

    @model_validator(mode="after")
    def _even_heads(self) -> Self:
        if self.head_dim % 2:
            raise ValueError(f"rotary positions turn pairs, so model.head_dim={self.head_dim} must be even")
        return self

    @property
    def gated_mlp(self) -> bool:
        return True

    @property
    def vector_weights(self) -> int:
        return (2 * self.layers + 1) * self.d_model
