"""What makes a run roll back. Every host raises the same one at the same step."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from jaxtyping import Array, Bool


@dataclass
class LossSpike(Exception):
    step: int
    """The first suspect one."""
    finite: bool
    advice: str = "Lower optimizer.lr or check the data"

    def __str__(self) -> str:
        symptom = (
            "The loss has been far too high"
            if self.finite
            else "The loss or its gradient has not been finite"
        )
        return f"{symptom} since step {self.step}."

    def targets(self, kept: list[int], patience: int) -> list[int]:
        # The update that does the harm comes before the loss that shows it.
        safe = self.step - 1 - (patience if self.finite else 0)
        return _best_first([step for step in kept if 0 < step < self.step], safe)

    def steps_to_skip(self, restored: int, patience: int) -> tuple[int, int] | None:
        return max(self.step - patience, restored + 1), self.step + patience - 1


@dataclass
class SilentDataCorruption(Exception):
    step: int
    symptom: str
    suspects: list[int] = field(default_factory=list)
    """Places in the mesh."""
    trusted: int | None = None
    """The last step that is known to be right, if checkpoints since may not be."""

    advice = "Replace it"

    @classmethod
    def among_replicas(cls, step: int, outvoted: Bool[Array, " devices"]) -> Self:
        return cls(step, "replicas of the weights differ", np.flatnonzero(outvoted).tolist())

    def targets(self, kept: list[int], patience: int) -> list[int]:
        return _best_first(kept, math.inf if self.trusted is None else self.trusted)

    def steps_to_skip(self, restored: int, patience: int) -> tuple[int, int] | None:
        return None


type Anomaly = LossSpike | SilentDataCorruption


def _best_first(steps: list[int], safe: float) -> list[int]:
    """The newest of the checkpoints that are surely from before the trouble, then the oldest of the rest."""
    return sorted(steps, key=lambda step: -step if step <= safe else step)
