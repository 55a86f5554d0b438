"""The shape that all decoder families share. Each family's own keys are in `families/`."""

import math
from abc import abstractmethod
from typing import Self

from pydantic import model_validator

from .section import DERIVED, Fraction, Positive, Section, Size

# Matrix units like multiples of 128, and so does every usual `tensor` size.
VOCAB_MULTIPLE = 128


class ModelConfig(Section):
    """The keys of every family."""

    family: str
    """Which architecture. It decides which of the keys below exist. Defaults to `llama`."""
    layers: Size = 4
    """Transformer blocks."""
    d_model: Size = 256
    """Width of the residual stream."""
    heads: Size = 4
    """Query heads."""
    kv_heads: Size = DERIVED
    """Key-value heads, a divisor of `heads`. Defaults to `heads`."""
    head_dim: Size = DERIVED
    """Width of a head. Defaults to `d_model / heads`."""
    mlp_dim: Size = DERIVED
    """Hidden width of the MLP. Defaults to 3 x `d_model` if it is gated, else to 4 x."""
    vocab_size: Size | None = None
    """Tokens that the model knows. Defaults to the tokenizer's."""
    tie_embeddings: bool = False
    """Whether the head reuses the embedding."""
    dropout: Fraction = 0.0
    """Dropout on the embedding and on what each attention and MLP adds to the residual stream."""
    sliding_window: Size | None = None
    """How many tokens each one attends to, itself included; null for its whole document."""
    norm_eps: Positive = 1e-5
    """The epsilon of every norm."""
    init_std: Positive = 0.02
    """Standard deviation of initial weights. Those that write to the residual stream get
    `sqrt(2 x layers)` times less."""

    @model_validator(mode="after")
    def _derive(self) -> Self:
        if self.head_dim is None and self.d_model % self.heads:
            raise ValueError(
                f"model.heads={self.heads} does not divide model.d_model={self.d_model}. "
                "Change one of them, or set model.head_dim"
            )
        self._default("head_dim", lambda: self.d_model // self.heads)
        self._default("kv_heads", lambda: self.heads)
        self._default("mlp_dim", lambda: (3 if self.gated_mlp else 4) * self.d_model)
        if self.heads % self.kv_heads:
            raise ValueError(
                f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. "
                f"Use a divisor, such as {math.gcd(self.heads, self.kv_heads)}"
            )
        return self

    @property
    @abstractmethod
    def gated_mlp(self) -> bool: ...

    @property
    @abstractmethod
    def vector_weights(self) -> int:
        """Parameters that no matrix product uses: norms, biases, learned positions."""

    def for_length(self, seq_len: int) -> Self:
        """This shape, fitted to rows of `seq_len` tokens."""
        return self

    @property
    def longest_row(self) -> int | None:
        return None

    @property
    def expert_count(self) -> int | None:
        return None

    @property
    def vocab(self) -> int:
        assert self.vocab_size is not None, "the tokenizer sets it before a model is built"
        return self.vocab_size

    @property
    def padded_vocab(self) -> int:
        return math.ceil(self.vocab / VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def residual_std(self) -> float:
        return self.init_std / math.sqrt(2 * self.layers)

    @property
    def attention_weights(self) -> int:
        return 2 * self.d_model * self.head_dim * (self.heads + self.kv_heads)

    @property
    def mlp_weights(self) -> int:
        """Of one layer."""
        return (3 if self.gated_mlp else 2) * self.d_model * self.mlp_dim

    @property
    def active_mlp_weights(self) -> int:
        """Those of one layer that a given token meets."""
        return self.mlp_weights
