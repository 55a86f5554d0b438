"""The way in: from a config to a finished run."""

from typing import TYPE_CHECKING, Any, NamedTuple

from ..configs import RunConfig
from . import hosts
from .start import plan_start

if TYPE_CHECKING:
    from .state import TrainState


class TrainResult(NamedTuple):
    state: "TrainState"
    """The final state, on the devices."""
    metrics: list[dict[str, Any]]
    """The lines of `metrics.jsonl`, those from before a resume included."""


class Stopped(Exception):
    """A signal stopped the run after it had saved. Calling `train` again carries on."""


def train(config: RunConfig) -> TrainResult:
    """Trains until `run.steps`, resuming if `run.dir` already holds the run."""
    hosts.join()
    with hosts.leader_first("data"):
        start = plan_start(config)
    hosts.check_shared(start.folder)

    from .loop import Loop

    state = Loop(start).run()
    if (step := int(state.step)) < config.run.steps:
        raise Stopped(f"Saved step {step} in {start.folder.path}. The same command carries on from there.")
    hosts.barrier("journal closed")
    return TrainResult(state, start.folder.metrics())
