"""What it took each run to reach one loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .curves import Curve
from .runs import Run

_LONGEST_WINDOW = 1000


class Target(NamedTuple):
    loss: float | None
    """None while no run has a loss."""
    by_evaluation: bool
    window: int
    """Steps over which the training loss is averaged."""
    curves: dict[Run, Curve]
    """The loss by which each run is judged."""

    def row_reached(self, run: Run) -> int | None:
        steps, losses = self.curves[run]
        reached = steps[losses <= self.loss] if self.loss is not None else steps[:0]
        return int(run.rows_at(reached[:1])[0]) if len(reached) else None


def choose_target(runs: Sequence[Run], loss: float | None) -> Target:
    """All runs are judged by the same measure: evaluation if all that have begun have one."""
    begun = [run for run in runs if len(run.steps)]
    by_evaluation = bool(begun) and all(run.last("eval_loss") is not None for run in begun)
    longest = max(run.last_step - run.first_step for run in runs)
    window = int(np.clip(longest // 20, 1, _LONGEST_WINDOW))
    curves = {
        run: run.curve("eval_loss") if by_evaluation else run.curve("loss").smoothed(window) for run in runs
    }
    if loss is None:
        loss = max((float(curve.y.min()) for curve in curves.values() if len(curve.y)), default=None)
    return Target(loss, by_evaluation, window, curves)
