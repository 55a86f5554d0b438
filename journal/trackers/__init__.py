"""Copies of a run's metrics, in TensorBoard and in Weights & Biases."""

import importlib.util
import time
from collections.abc import Callable
from typing import Self

from ...common.errors import InputError
from ...configs import RunConfig
from ...configs.run import LogConfig
from ..folder import RunFolder
from ..lines import Row
from .relay import Relay
from .to_tensorboard import EventFiles
from .to_wandb import WandbRun

__all__ = ["Trackers", "check_trackers"]

CLOSE_SECONDS = 20.0


def check_trackers(log: LogConfig) -> None:
    for key, library in {"tensorboard": "tensorboardX", "wandb": "wandb"}.items():
        # A folder named `wandb`, which that library leaves wherever it runs, is found too, but has no origin.
        if getattr(log, key) and not getattr(importlib.util.find_spec(library), "origin", None):
            raise InputError(f"log.{key} needs {library}. Install meshrun's `{key}` extra.")


class Trackers:
    """No call raises, and only closing waits. `complain` is called once for each tracker, from any thread."""

    def __init__(self, folder: RunFolder, config: RunConfig, complain: Callable[[str], None]) -> None:
        self._relays: list[Relay] = []
        if config.log.tensorboard:
            self._relays.append(Relay("TensorBoard", EventFiles(folder), folder, complain))
        if config.log.wandb:
            self._relays.append(Relay("Weights & Biases", WandbRun(folder, config), folder, complain))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        deadline = time.monotonic() + CLOSE_SECONDS
        for relay in self._relays:
            relay.end(failed=error is not None)
        for relay in self._relays:
            relay.wait(max(deadline - time.monotonic(), 0))

    def rewind(self, step: int) -> None:
        """The run goes on from this step. Call it after the journal's `rewind`, and before any row."""
        for relay in self._relays:
            relay.inbox.put(step)

    def metrics(self, row: Row) -> None:
        for relay in self._relays:
            relay.inbox.put(dict(row))
