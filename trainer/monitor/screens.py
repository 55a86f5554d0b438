"""Progress in a file, and on a terminal."""

import datetime
import sys

from tqdm import tqdm

from ...journal.lines import Row
from ...runtime.console import say, unheard


class Lines:
    """A plain line for each logged step."""

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def rewind(self, step: int) -> None:
        pass

    def show(self, row: Row) -> None:
        say(progress_line(row, self.steps))

    def close(self) -> None:
        pass


class LiveLine(Lines):
    """One line that rewrites itself. Evaluations scroll past above it."""

    _bar: tqdm | None = None

    def show(self, row: Row) -> None:
        if "eval_loss" in row:
            super().show(row)
        text = progress_line(row, self.steps, brief=True)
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


def progress_line(row: Row, steps: int, brief: bool = False) -> str:
    """A brief one fits 80 columns."""
    left = datetime.timedelta(seconds=round((steps - row["step"]) * row["step_seconds"]))
    evaluation = [name for name in row if name.startswith(("eval_loss", "eval_accuracy"))]
    parts = [
        f"step {row['step']:>{len(str(steps))}}/{steps}",
        f"loss {row['loss']:.4f}",
        *([] if brief else [f"lr {row['lr']:.2e}"]),
        f"{row['tokens_per_s']:,.0f} tokens/s",
        *([f"MFU {row['mfu']:.1%}"] if row["mfu"] else []),
        f"{row['memory_gib']:.1f} GiB",
        f"{left} left",
        *([f"${row['cost_usd']:,.2f}"] if row["cost_usd"] and not brief else []),
        *(f"{name} {row[name]:.4f}" for name in evaluation if not brief),
    ]
    return "  ".join(parts)
