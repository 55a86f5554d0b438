"""What makes a run go back. Every host raises the same one at the same step."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Array, Bool


@dataclass
class Diverged(Exception):
    step: int
    """The first suspect one."""
    finite: bool


@dataclass
class Miscomputed(Exception):
    step: int
    symptom: str
    suspects: list[int] = field(default_factory=list)
    """Places in the mesh."""
    trusted: int | None = None
    """The last step that is known to be right, if checkpoints since may not be."""

    @classmethod
    def among_replicas(cls, step: int, outvoted: Bool[Array, " devices"]) -> "Miscomputed":
        return cls(step, "replicas of the weights differ", np.flatnonzero(outvoted).tolist())
