"""The arithmetic of an interleaved pipeline (arXiv:2104.04473)."""

import math
from dataclasses import dataclass

from .mesh import MeshConfig
from .step import StepConfig

_MOST_VIRTUAL_STAGES = 4
_MICROBATCHES_PER_STAGE = 4


@dataclass(frozen=True)
class Pipeline:
    """The stack is cut into `stages x virtual_stages` chunks, dealt to the stages in turn.

    At each tick every stage runs one chunk on one microbatch, and passes the result on.
    """

    layers: int
    """Where layers are unlike, a repeat of their pattern counts as one, here and below."""
    stages: int
    microbatches: int
    virtual_stages: int
    gather_once: bool = False
    """Whether a device holds its stage's weights, and their gradients, whole along `fsdp` for all of the step."""

    @property
    def depth(self) -> int:
        """Layers in a chunk. The last chunks are filled up with layers that change nothing."""
        return math.ceil(self.layers / (self.stages * self.virtual_stages))

    @property
    def slots(self) -> int:
        return self.stages * self.virtual_stages * self.depth

    @property
    def ticks(self) -> int:
        return self.microbatches * self.virtual_stages + self.stages - 1

    @property
    def idle(self) -> float:
        """The share of the stages' time that goes to the bubble and to filler layers."""
        return 1 - self.layers * self.microbatches / (self.ticks * self.stages * self.depth)


def plan_pipeline(mesh: MeshConfig, layers: int, batch_size: int, step: StepConfig) -> Pipeline | None:
    stages, rows = mesh.stage, batch_size // mesh.batch_shards
    if stages <= 1:
        return None
    counts = [step.microbatches]
    if step.microbatches == 1:
        counts = [count for count in range(1, _MICROBATCHES_PER_STAGE * stages + 1) if rows % count == 0]
    plans = [
        Pipeline(layers, stages, count, virtual_stages)
        for count in counts
        for virtual_stages in ([step.interleave] if step.interleave else range(1, _MOST_VIRTUAL_STAGES + 1))
        # A full group of microbatches comes back to the first stage just as that falls free.
        if virtual_stages == 1 or count % stages == 0
    ]
    return min(plans, key=lambda plan: plan.idle, default=None)
