from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from ..section import DERIVED, Fraction, Positive, Section, Size, Text
from .layers import LayerShape, Matrix

Storage = Literal["f32", "bf16", "int8", "nf4"]
BLOCK = 64
"""How many quantised weights share a float32 scale."""
BYTES_PER_WEIGHT: dict[Storage, float] = {"f32": 4, "bf16": 2, "int8": 1 + 4 / BLOCK, "nf4": 0.5 + 4 / BLOCK}
_PARTS = ("attention", "mlp")


class LoraConfig(Section):
    """Low-rank adapters (arXiv:2106.09685). All other weights are frozen, but for a classifier's head."""

    rank: Size
    """Of each adapter."""
    alpha: Positive = DERIVED
    """An adapter's output is scaled by `alpha / rank`. Defaults to twice the rank."""
    targets: tuple[Text, ...] = _PARTS
    """Which projections get adapters: those of `attention` or `mlp`, `all-linear`, or PEFT's names, such as
    `q_proj`. Routed experts get them only from `experts`, and routers never."""
    dropout: Fraction = Field(default=0.0, exclude_if=lambda rate: not rate)
    """Dropout on each adapter's input."""
    base: Storage = Field(default="f32", exclude_if=lambda base: base == "f32")
    """The type of the frozen matrices. `nf4` is QLoRA's (arXiv:2305.14314)."""

    @model_validator(mode="after")
    def _derive(self) -> Self:
        if self.dropout and "experts" in self.targets:
            raise ValueError(
                "adapters on routed experts take no dropout, as in PEFT. "
                "Leave out model.lora.dropout, or `experts` from model.lora.targets"
            )
        self._default("alpha", lambda: 2.0 * self.rank)
        return self

    @property
    def bytes_per_weight(self) -> float:
        """Of a frozen matrix in a block, with its scales."""
        return BYTES_PER_WEIGHT[self.base]

    @property
    def bytes_per_table_weight(self) -> float:
        """The embedding and the head are never quantised."""
        return max(self.bytes_per_weight, 2)

    def adapts(self, matrix: Matrix, part: str | None) -> bool:
        """`part` is the one that lists it: `attention` or `mlp`."""
        return any(_matches(target, matrix, part) for target in self.targets)

    def check_targets(self, layers: Sequence[LayerShape]) -> None:
        parts = {
            (each, part) for layer in layers for part in _PARTS for each in getattr(layer, part).matrices
        }
        self.check_among([*parts])

    def check_among(self, matrices: Sequence[tuple[Matrix, str | None]]) -> None:
        """`attention` or `mlp` may match nothing beside another target, as the default must suit every model."""

        def found(target: str) -> bool:
            return any(_matches(target, *each) for each in matrices)

        idle = [target for target in self.targets if not found(target)]
        wrong = [target for target in idle if target not in _PARTS]
        if wrong or len(idle) == len(self.targets):
            names = [*_PARTS, "all-linear", "experts", *sorted({matrix.name for matrix, _ in matrices})]
            raise ValueError(
                f"model.lora.targets={wrong or idle} matches no projection of this model. "
                f"Choose from {', '.join(filter(found, names))}; the end of a dotted name will do"
            )


def _matches(target: str, matrix: Matrix, part: str | None) -> bool:
    if matrix.experts or matrix.name == "router":
        return target == "experts" and bool(matrix.experts)
    if target in _PARTS:  # A name without a dot lies in the block itself, beside both.
        return target == part and "." in matrix.name
    return target == "all-linear" or f".{matrix.name}".endswith(f".{target}")
