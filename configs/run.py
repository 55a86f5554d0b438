"""The run itself, and how often it saves, evaluates and logs."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from .section import Count, Section, Size, Text

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)([smh])")


class RunSection(Section):
    """Where the run lives and how long it goes on."""

    dir: Text = "runs/default"
    """The run folder, local or `gs://`. If it already holds a run, that run resumes."""
    seed: Annotated[Count, Field(lt=2**32)] = 0
    """Decides the initial weights, the order of the data and dropout."""
    steps: Annotated[Size, Field(lt=2**31)] = 2000
    """Optimiser updates in all. Raise it to extend a finished run."""
    branch_from: Text | None = None
    """`RUN/checkpoints/STEP`, or `RUN` for its newest. A new run starts at that step, with its weights,
    optimiser state and position in the data."""


class TaskConfig(Section):
    """What the model learns."""

    name: Literal["pretrain"] = "pretrain"
    """`pretrain` predicts the next token of packed documents."""


class CheckpointConfig(Section):
    """When to save, and what to keep."""

    every: int | str = 500
    """A number of steps, or a time such as `90s`, `10m` or `2h`. The last step is always saved."""
    keep: Size = 3
    """How many of the newest checkpoints stay."""
    keep_every: Size | None = None
    """Checkpoints at multiples of this step stay for good."""

    @field_validator("every", mode="before")
    @classmethod
    def _steps_or_time(cls, value: Any) -> int | str:
        text = str(value)
        if text.isdecimal() and int(text) > 0:
            return int(text)
        if _DURATION.fullmatch(text):
            return text
        raise ValueError(f"{value!r} is neither a number of steps, such as 500, nor a time, such as 10m")

    @property
    def every_seconds(self) -> float | None:
        match = _DURATION.fullmatch(str(self.every))
        return float(match[1]) * _SECONDS[match[2]] if match else None


class EvalConfig(Section):
    """Evaluation on `data.eval` during training."""

    every: Size = 500
    """Steps between evaluations. The last step is always evaluated."""
    batches: Size | None = None
    """At most this many batches of each set; null takes all of it."""


class LogConfig(Section):
    """Metrics and progress."""

    every: Size = 10
    """Steps between lines of `metrics.jsonl`. The loop waits for the device only at these."""
