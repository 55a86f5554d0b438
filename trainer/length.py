"""Epochs, tokens and a warm-up's share as steps, and steps as epochs of each source."""

import math
from fractions import Fraction
from typing import NamedTuple

from ..checkpointing.info import CheckpointInfo, past_data
from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.data import SYNTHETIC, DataConfig
from ..configs.run import MOST_STEPS
from ..corpus import Corpus

_EPOCHS_FROM = "run.epochs from step"


class Length(NamedTuple):
    epochs_from: int
    """The step from which epochs count: 0, or that of a branch to other text."""
    epochs: dict[str, float]
    """Of each source that has an end, by label."""
    notes: list[str]

    @property
    def provenance(self) -> dict[str, str]:
        """For the checkpoints, since a branch may outlive its parent."""
        return {_EPOCHS_FROM: str(self.epochs_from)} if self.epochs_from else {}


def with_length(
    config: RunConfig, corpus: Corpus, origin: CheckpointInfo | None, resuming: bool
) -> tuple[RunConfig, Length]:
    """Fills in `run.steps`, and the lengths of the schedule and its warm-up, which keep those of the first start."""
    run, first, notes = config.run, _epochs_from(config, corpus, origin, resuming), []
    steps = _steps(config, corpus, first)
    if steps > MOST_STEPS:
        raise InputError(
            f"{run.length} makes {steps:,} steps, and a run can have {MOST_STEPS:,}. "
            "Shorten it, or raise data.batch_size."
        )
    if run.steps not in (None, steps):
        notes.append(f"{run.length} decides, not run.steps={run.steps}. To change that, set {run.key}=null.")
    optimizer = config.optimizer.over(steps)
    if origin and resuming:
        then = origin.config.optimizer
        optimizer = config.optimizer.over(then.decay_steps or steps)
        if 0 < config.optimizer.warmup_steps < 1 and optimizer.warmup_steps != then.warmup_steps:
            optimizer = optimizer.model_copy(update={"warmup_steps": then.warmup_steps})
            notes.append(
                f"The warm-up keeps its {then.warmup_steps:,} steps: a share counts only at the first start. "
                "To change it, set optimizer.warmup_steps to a number of steps."
            )
    config = config.with_keys("run", steps=steps).model_copy(update={"optimizer": optimizer})
    return config, Length(first, _epochs(config.stored_data, corpus, first, steps), notes)


def _epochs_from(config: RunConfig, corpus: Corpus, origin: CheckpointInfo | None, resuming: bool) -> int:
    if not origin:
        return 0
    if not resuming and past_data(config.data, corpus, origin.step)["digests"] != origin.past_data["digests"]:
        return origin.step
    return int(origin.provenance.get(_EPOCHS_FROM, 0))


def _steps(config: RunConfig, corpus: Corpus, first: int) -> int:
    """Skipped batches play no part, or a rollback would move the end of a run that is under way."""
    run, data = config.run, config.stored_data
    if not run.epochs:
        return config.data.steps_for(run.tokens) if run.tokens else run.steps
    # As a float, 1.1 epochs of 80 rows would be a little over 88 rows, and so a step more.
    epochs, rows, drawn, steps = Fraction(str(run.epochs)), _rows(data, corpus), set(), 0
    for start, _, weights in _phases(data, first, MOST_STEPS):
        if drawn and steps <= start:  # A source that starts after the end adds nothing.
            break
        drawn |= {source for source, weight in enumerate(weights) if weight}
        tokens = math.ceil(epochs * sum(rows[source] for source in drawn)) * data.seq_len
        steps = data.steps_for(data.tokens_until(first) + tokens)
    return steps


def _epochs(data: DataConfig, corpus: Corpus, first: int, last: int) -> dict[str, float]:
    phases, epochs = _phases(data, first, last), {}
    for n, (label, rows) in enumerate(zip(corpus.train, _rows(data, corpus), strict=True)):
        if data.train_sources[n].path != SYNTHETIC:
            tokens = sum(
                (data.tokens_until(stop) - data.tokens_until(start)) * weights[n] / sum(weights)
                for start, stop, weights in phases
            )
            epochs[label] = tokens / data.seq_len / rows
    return epochs


def _phases(data: DataConfig, first: int, last: int) -> list[tuple[int, int, tuple[float, ...]]]:
    """The start, stop and weights of each stretch of constant weights between two steps."""
    starts, weights = zip(*data.phases(), strict=True)
    bounds = [min(max(step, first), last) for step in (*starts, last)]
    return [phase for phase in zip(bounds, bounds[1:], weights, strict=False) if phase[0] < phase[1]]


def _rows(data: DataConfig, corpus: Corpus) -> list[int]:
    """A stream's last token is only a target."""
    width, sizes = corpus.width, map(len, corpus.train.values())
    return [size // width if width else (size - 1) // data.seq_len for size in sizes]
