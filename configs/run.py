"""The run itself, and how often it saves, evaluates and logs."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidatorFunctionWrapHandler, field_validator, model_validator

from .section import Count, NonNegative, Positive, Section, Size, Text

LENGTHS = ("steps", "epochs", "tokens")
DEFAULT_STEPS, MOST_STEPS = 2000, 2**31 - 1
AMOUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
MOST_PROFILED_STEPS = 100  # A trace is held in memory until it ends.
_SECONDS = {"s": 1, "m": 60, "h": 3600}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)([smh])")


def seconds_in(text: str) -> float | None:
    match = _DURATION.fullmatch(text)
    return float(match[1]) * _SECONDS[match[2]] if match else None


def quantity_in(text: str, units: Mapping[str, float], least: float = 1) -> float | None:
    """Of a number with one of the units, such as `1.5T` or `1e9`, if it comes to between `least` and 1e20."""
    match = re.fullmatch(r"(\d*\.?\d+|\d+\.)(e\+?\d\d?)? ?([a-z]?)", text.lower().replace("_", ""))
    value = float(match[1] + (match[2] or "")) * units.get(match[3], 0) if match else 0
    return value if least <= value <= 1e20 else None


def tokens_in(value: Any) -> int | None:
    if value is None:
        return None
    if not (amount := quantity_in(str(value), AMOUNTS)):
        raise ValueError(f"{value!r} is not a number of tokens. Write it as 300M, 10B, 1.5T or 1e9")
    return round(amount)


Amount = Annotated[int | None, BeforeValidator(tokens_in)]


class RunSection(Section):
    """Where the run lives and how long it goes on."""

    dir: Text = "runs/default"
    """The run folder, local, `gs://` or `s3://`. If it already holds a run, that run resumes."""
    seed: Annotated[Count, Field(lt=2**32)] = 0
    """Decides the initial weights, the order of the data and dropout."""
    steps: Annotated[Size, Field(le=MOST_STEPS)] = DEFAULT_STEPS
    """Optimiser updates in all. Raise it to extend a finished run. With `epochs` or `tokens` it is
    [derived](training.md#the-length-of-a-run)."""
    epochs: Positive | None = None
    """In place of `steps`: passes over the training rows, such as 3 or 0.5."""
    tokens: Amount = None
    """In place of `steps`: tokens in all, such as `300M`, `10B`, `1.5T` or `1e9`."""
    branch_from: Text | None = None
    """`RUN/checkpoints/STEP`, or `RUN` for its newest. A new run starts at that step, with its weights,
    optimiser state and position in the data."""

    @field_validator("steps", mode="wrap")
    @classmethod
    def _may_be_derived(cls, steps: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        return steps if steps is None else validate(steps)

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.tokens:
            raise ValueError("run.epochs and run.tokens are both set. Keep one")
        if not (self.steps or self.epochs or self.tokens):
            raise ValueError("The run has no length. Set run.steps, run.epochs or run.tokens")
        if self.key != "run.steps" and "steps" not in self.model_fields_set:
            object.__setattr__(self, "steps", None)
        return self

    @property
    def key(self) -> str:
        """The one that decides the length."""
        return "run.epochs" if self.epochs else "run.tokens" if self.tokens else "run.steps"

    @property
    def length(self) -> str:
        return f"{self.key}={self.epochs or self.tokens or self.steps:.15g}"


class CheckpointConfig(Section):
    """When to save, and what to keep."""

    every: int | str = 500
    """A number of steps; a time such as `90s`, `10m` or `2h`; or `auto`, which weighs the measured cost of a
    save against the rate of failures. The last step is always saved."""
    keep: Size = 3
    """How many of the newest checkpoints stay. A checkpoint also stays as long as the `keep` and `keep_every` that it
    was saved under say."""
    keep_every: Size | None = None
    """Checkpoints at multiples of this step stay for good."""
    local_dir: Text | None = None
    """A fast folder on each host, such as NVMe or `/dev/shm`, for frequent saves between the durable ones."""
    local_every: int | str = "auto"
    """As `every`, for `local_dir`."""

    @field_validator("every", "local_every", mode="before")
    @classmethod
    def _steps_or_time(cls, value: Any) -> int | str:
        text = str(value)
        if re.fullmatch(r"\d+(\.\d+)?(e\+?\d\d?)?", text) and float(text) >= 1 and float(text).is_integer():
            return int(float(text))
        if text == "auto" or seconds_in(text) is not None:
            return text
        raise ValueError(f"{value!r} is not a number of steps, such as 500, a time, such as 10m, or auto")

    @field_validator("local_dir")
    @classmethod
    def _on_the_host(cls, path: str | None) -> str | None:
        if path and "://" in path:
            raise ValueError(f"{path} is not a folder on the hosts. Name a disk of theirs, or /dev/shm")
        return path


class RecoveryConfig(Section):
    """The guards against hangs, loss spikes and silent data corruption."""

    hang_seconds: Positive = 60
    """A step hangs once it has taken this long, and ten times as long as recent steps. Starting, compiling,
    saving and evaluating get 30 times this."""
    spike: Positive | None = 0.5
    """The least rise above its best average at which a loss is [suspect](reliability.md#loss-spikes). With null,
    only one that is not finite is."""
    patience: Size = 10
    """So many suspect steps in a row roll the run back."""
    max_rollbacks: Count = 3
    """The run gives up when it needs more than these within 1,000 steps."""
    check_every: Size | None = 500
    """Steps between checks for silent data corruption, which cost about two steps each. null makes none."""


class EvalConfig(Section):
    """Evaluation during training, on `data.eval` and on [benchmarks](benchmarks.md)."""

    every: Size = 500
    """Steps between evaluations. The last step is always evaluated."""
    batches: Size | None = None
    """At most this many batches of each set, of the first step's size; null takes all of it."""
    tokens: Amount = None
    """At most this many tokens of each set, such as `1M`: the same ones whatever the batch size."""
    tasks: tuple[Text, ...] = ()
    """Tasks, groups or tags of lm-evaluation-harness, such as `[hellaswag, gsm8k]`. Needs the `eval` extra."""
    include_path: Text | None = None
    """A folder with YAML files of your own tasks."""
    limit: Size | None = None
    """At most this many documents of each task; null takes all."""
    num_fewshot: Count | None = None
    """Solved examples in each prompt; null leaves that to each task."""
    chat: bool = False
    """Whether the tasks' prompts go through the chat template."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _one_or_more(cls, tasks: Any) -> Any:
        return tasks.replace(",", " ").split() if isinstance(tasks, str) else tasks or ()

    @property
    def shipped_folder(self) -> str | None:
        """`include_path`, if a launch takes it along. Any other must be on the first host already."""
        path = os.path.normpath(self.include_path or ".")
        return path if self.tasks and not path.startswith((".", "/", "~")) else None


class LogConfig(Section):
    """Metrics and progress."""

    every: Size = 10
    """Steps between lines of `metrics.jsonl`. A line is written while the next step runs."""
    norms: bool = False
    """Also logs the [norms](debugging.md#norms-by-layer) of each layer's weights, gradients and updates."""
    tensorboard: bool = False
    """Also writes the metrics to `tensorboard/` in the run folder. Needs the `tensorboard` extra."""
    wandb: Text | None = None
    """Also sends them to this Weights & Biases `PROJECT` or `ENTITY/PROJECT`. Needs the `wandb` extra."""
    usd_per_hour: NonNegative | None = None
    """The rent of one chip, for `cost_usd`. By default the hardware catalogue's."""
    profile: tuple[Size, Size] | None = None
    """The first and the last step to profile, as in `[20, 24]`."""

    @field_validator("profile", mode="before")
    @classmethod
    def _two_steps(cls, steps: Any) -> Any:
        if steps is not None and not (isinstance(steps, list | tuple) and len(steps) == 2):
            raise ValueError(f"{steps!r} is not a first and a last step. Write them as [20, 24]")
        return steps

    @field_validator("profile")
    @classmethod
    def _a_few_steps(cls, steps: tuple[int, int] | None) -> tuple[int, int] | None:
        if steps and not 0 <= steps[1] - steps[0] < MOST_PROFILED_STEPS:
            raise ValueError(
                f"name the first and the last of 1 to {MOST_PROFILED_STEPS} steps, as in [20, 24]"
            )
        return steps
