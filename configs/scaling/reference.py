"""The `scaling` section."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from ..run import tokens_in
from ..section import DERIVED, NonNegative, Positive, Section, Size


class Scaling(Section):
    """Optional: a tuned run, from which the keys that a config leaves out [follow](sweeps.md#scaling-from-the-depth)
    `model.layers`. Loading consumes it, so a run's own `config.yaml` has the derived keys in its place."""

    layers: Size
    """Its depth, and the default of `model.layers`."""
    d_model: Size
    """Its width, which grows with the depth, in whole heads."""
    head_dim: Size
    """The width of a head, at every size."""
    heads: Size = DERIVED
    """Defaults to `d_model / head_dim`."""
    kv_heads: Size | None = None
    """They keep their share of the heads; null leaves them to the family."""
    mlp_dim: Size | None = None
    """It grows with the width; null leaves it to the family."""
    tokens: Annotated[int, BeforeValidator(tokens_in)]
    """Its length, such as `300M`, which grows as layers x width²."""
    budget: Positive = 1.0
    """Trains for this multiple of the rule's tokens."""
    batch_size: Size
    """Its rows in a step."""
    seq_len: Size | None = None
    """Its tokens in a row. Defaults to `data.seq_len`."""
    batch_exponent: Annotated[float, Field(ge=0, lt=1)] = 0.383
    """The tokens in a step grow as the run's tokens to this power."""
    batch_multiple: Size | None = None
    """Rounds the batch to a multiple of this. With null it doubles or halves, but not to under 8 rows."""
    lr: Positive
    """Its peak learning rate."""
    min_lr: NonNegative | None = None
    """It keeps its share of `lr`; null leaves it to `optimizer`."""
    lr_exponent: Annotated[float, Field(ge=-1, le=1)] = -0.3
    """The rate goes as the square root of the tokens in a step, times the run's tokens to this power."""

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        self._default("heads", lambda: max(self.d_model // self.head_dim, 1))
        if self.d_model % self.heads or (
            "heads" not in self.model_fields_set and self.d_model % self.head_dim
        ):
            raise ValueError(
                f"scaling.d_model={self.d_model} is no whole number of heads. Change it, or scaling.head_dim"
            )
        return self
