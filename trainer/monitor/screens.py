"""Progress in a file, and on a terminal."""

import datetime
import shutil
import sys
import time
from collections.abc import Sequence

from tqdm import tqdm

from ...journal.lines import BENCHMARK, NORMS, Row, seconds_left
from ...journal.rollouts import printable
from ...runtime.console import say, unheard
from ..recovery.nonfinite import is_fault
from ..tasks.metrics import RESERVED
from .completions import shortened

_OF_COMPLETIONS = {"completion_length": "length {:.1f}", "entropy": "entropy {:.3f}", "kl": "kl {:.4f}"}
# Shown in a form of their own, or left to `metrics.jsonl`.
_OF_SAMPLING = ("reward", *_OF_COMPLETIONS, "unscored", "truncated", "flat_groups", "clipped", "sampler_gap")
_NOT_THE_TASKS = ("eval_", "gpu_", BENCHMARK, *NORMS)
_MOST_SCORES = 6
_SAMPLE_SECONDS = 20


class Lines:
    """A plain line for each logged step, and one for its best completion."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def rewind(self, step: int) -> None:
        pass

    def show(self, row: Row, samples: Sequence[Row] = ()) -> None:
        say("\n".join([progress_line(row, self.steps), *map(sample_line, samples[:1])]))

    def close(self) -> None:
        pass


class LiveLine(Lines):
    """One line that rewrites itself. Evaluations, and now and then a completion, scroll past above it."""

    _bar: tqdm | None = None
    _sample_at = 0.0

    def show(self, row: Row, samples: Sequence[Row] = ()) -> None:
        if _evaluation(row) or (samples and time.monotonic() >= self._sample_at):
            self._sample_at = time.monotonic() + _SAMPLE_SECONDS
            super().show(row, samples)
        text = progress_line(row, self.steps, brief=True, columns=shutil.get_terminal_size().columns)
        if self._bar is None:
            self._bar = tqdm(
                desc=text, total=self.steps, bar_format="{desc} {bar}", file=sys.stderr, dynamic_ncols=True
            )
        self._bar.n = row["step"]
        self._bar.set_description_str(text)

    def close(self) -> None:
        if self._bar is not None:
            with unheard():
                self._bar.close()


def progress_line(row: Row, steps: int, brief: bool = False, columns: int = 80) -> str:
    """A brief one keeps to so many columns. The gauges give way first, and then the task's last metrics."""
    left = datetime.timedelta(seconds=round(seconds_left(row, steps)))
    sampled = "completion_length" in row
    own = [f"{printable(name)} {row[name]:.4g}" for name in _of_the_task(row)]
    of_completions = [
        form.format(row[name]) for name, form in _OF_COMPLETIONS.items() if sampled and name in row
    ]
    first = [
        f"step {row['step']:>{len(str(steps))}}/{steps}",
        f"{(lead := leading_metric(row))} {row[lead]:.4f}",
        *(["skipped"] if "grad_norm" in row and is_fault(row) else []),
        *(f"{name} {row[name]:.3f}" for name in row if name.startswith("reward/") and sampled and not brief),
        *of_completions[: 2 if brief else None],
    ]
    gauges = [
        *([] if brief else [f"lr {row['lr']:.2e}"]),
        f"{row['tokens_per_s']:,.0f} tokens/s",
        *([f"MFU {row['mfu']:.1%}"] if row["mfu"] else []),
        f"{row['memory_gib']:.1f} GiB",
    ]
    last = [
        f"{left} left",
        *([f"${row['cost_usd']:,.2f}"] if row["cost_usd"] and not brief else []),
        *(f"{name.removeprefix(BENCHMARK)} {row[name]:.4f}" for name in _evaluation(row) if not brief),
    ]
    middle = own + ([] if brief and sampled else gauges)
    while brief and middle[1:] and len("  ".join(first + middle + last)) >= columns:
        middle.pop()
    return "  ".join(first + middle + last)


def sample_line(sample: Row, width: int = 60) -> str:
    prompt, completion = (shortened(printable(sample[key]), width) for key in ("prompt", "completion"))
    return f"  {prompt} -> {completion}" + (
        f"  (reward {sample['reward']:.3g})" if "reward" in sample else ""
    )


def leading_metric(row: Row) -> str:
    """A policy gradient's loss stays near 0, however well the model does."""
    return "reward" if "reward" in row and "completion_length" in row else "loss"


def _of_the_task(row: Row) -> list[str]:
    shown = (*RESERVED, *(_OF_SAMPLING if "completion_length" in row else ()))
    return [
        name
        for name, value in row.items()
        if isinstance(value, float)
        and name.partition("/")[0] not in shown
        and not name.startswith(_NOT_THE_TASKS)
    ]


def _evaluation(row: Row) -> list[str]:
    held_out = [f"eval_{name}" for name in (leading_metric(row), "accuracy", *_of_the_task(row))]
    scores = [name for name in row if name.startswith(BENCHMARK)]
    return [name for name in row if name.partition("/")[0] in held_out] + scores[:_MOST_SCORES]
