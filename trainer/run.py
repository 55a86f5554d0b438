"""The way in: from a config to a finished run."""

import contextlib
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from ..configs import RunConfig
from ..journal.claim import Claim
from . import hosts
from .start import plan_start

if TYPE_CHECKING:
    from .state import TrainState

# A scheduler may start a job again while its last processes are still saving on other hosts.
_HANDOVER_SECONDS = 300


class TrainResult(NamedTuple):
    state: "TrainState"
    """The final state, on the devices."""
    metrics: list[dict[str, Any]]
    """The lines of `metrics.jsonl`, those from before a resume included."""


class Stopped(Exception):
    """A signal stopped the run after it had saved. Calling `train` again carries on."""


def train(config: RunConfig) -> TrainResult:
    """Trains until `run.steps`, resuming if `run.dir` already holds the run."""
    return train_since(config, time.time())


def train_since(config: RunConfig, began: float) -> TrainResult:
    hosts.join()
    with contextlib.ExitStack() as stack:
        with hosts.leader_first("data"):
            start, claim = plan_start(config), None
            if hosts.is_leader():
                claim = stack.enter_context(Claim(start.folder, _HANDOVER_SECONDS * hosts.launched()))
                if start.kept != start.folder.checkpoint_steps():  # The job before this one was still saving.
                    start = plan_start(config)
        hosts.check_shared(start.folder)

        from .attempt import Attempt

        state = Attempt(start, claim, began).run()
    if (step := int(state.step)) < config.run.steps:
        raise Stopped(f"Saved step {step} in {start.folder.path}. The same command carries on from there.")
    hosts.barrier("journal closed")
    return TrainResult(state, start.folder.metrics())
