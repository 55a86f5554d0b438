from typing import Literal, Self

from pydantic import model_validator

from ..section import DERIVED, Positive, Section, Size


class LoraConfig(Section):
    """Low-rank adapters (arXiv:2106.09685). All other weights are frozen, but for a classifier's head."""

    rank: Size
    """Of each adapter."""
    alpha: Positive = DERIVED
    """An adapter's output is scaled by `alpha / rank`. Defaults to twice the rank."""
    targets: tuple[Literal["attention", "mlp"], ...] = ("attention", "mlp")
    """Whose projections get adapters. Experts get none."""

    @model_validator(mode="after")
    def _derive(self) -> Self:
        self._default("alpha", lambda: 2.0 * self.rank)
        return self
