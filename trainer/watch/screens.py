"""Progress in a file, and on a terminal."""

import sys

from tqdm import tqdm

from ...journal.lines import Row
from ..progress import progress_line, say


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
            self._bar.close()
