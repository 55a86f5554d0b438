"""The planner's speed beside the measured one, for each set of devices that a run has had."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ..lines import Row
from .curves import Array
from .runs import Run


class Setup(NamedTuple):
    devices: str
    mesh: str
    planned_seconds: float | None


def rows_by_setup(run: Run) -> dict[Setup, Array]:
    """Which logged steps each did. A restart may come with fewer hosts, and so with another plan."""
    takeovers: list[tuple[int, Setup]] = []
    for event in run.events:
        if event["event"] == "start":
            takeovers.append((event["step"], _setup(event)))
        elif event["event"] == "rollback" and takeovers:
            takeovers.append((event["step"], takeovers[-1][1]))
    spans, end = defaultdict(list), len(run.steps)
    for step, setup in reversed(takeovers):  # The last to do a step is the one whose row stands.
        if (start := int(np.searchsorted(run.steps, step, side="right"))) < end:
            spans[setup].append(np.arange(start, end))
            end = start
    return {setup: np.concatenate(spans[setup][::-1]) for setup in reversed(spans)}


def _setup(start: Row) -> Setup:
    mesh = ", ".join(f"{axis} {size}" for axis, size in start["mesh"].items() if size > 1)
    return Setup(f"{start['devices']} x {start['device']}", mesh, start.get("planned_step_seconds"))
