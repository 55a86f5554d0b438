"""Progress in a notebook's cell: a bar, the latest line and a plot of the loss or reward, redrawn in place."""

import base64
import html
import importlib.util
import io
import time
from collections.abc import Sequence
from typing import Any

from ...journal import RunFolder
from ...journal.lines import Row
from .screens import Lines, leading_metric, progress_line, sample_line

_PAUSE_SECONDS = 2
_PAUSE_IN_DRAWINGS = 30  # The devices wait while the plot is drawn.


class Cell(Lines):
    def __init__(self, steps: int, folder: RunFolder) -> None:
        from IPython.display import DisplayHandle

        super().__init__(steps)
        self._rows, self._handle, self._next_at = folder.metrics(), DisplayHandle(), 0.0
        self._latest: Row | None = None
        self._samples: Sequence[Row] = ()

    def rewind(self, step: int) -> None:
        self._rows = [row for row in self._rows if row["step"] <= step]

    def show(self, row: Row, samples: Sequence[Row] = ()) -> None:
        self._rows.append(row)
        self._latest, self._samples = row, samples
        if time.monotonic() >= self._next_at:
            self._draw(row)

    def close(self) -> None:
        if self._latest:
            self._draw(self._latest)

    def _draw(self, last: Row) -> None:
        began = time.monotonic()
        line = "\n".join([progress_line(last, self.steps), *(sample_line(x, 200) for x in self._samples)])
        page = (
            f'<progress value="{last["step"]}" max="{self.steps}" style="width: 640px; max-width: 100%"></progress>'
            f"<pre>{html.escape(line)}</pre>{_plot(self._rows, self.steps)}"
        )
        send = self._handle.update if self._next_at else self._handle.display
        send({"text/html": page, "text/plain": line}, raw=True)
        self._next_at = began + max(_PAUSE_SECONDS, _PAUSE_IN_DRAWINGS * (time.monotonic() - began))


def _plot(rows: list[Row], steps: int) -> str:
    if not importlib.util.find_spec("matplotlib"):
        return "<p>For a plot of the loss, install meshrun's <code>notebook</code> extra.</p>"
    from matplotlib.figure import Figure

    last = rows[-1] if rows else {}
    lead = leading_metric(last)
    below = [name for name in ("completion_length", "entropy") if {name, "completion_length"} <= last.keys()]
    figure = Figure(figsize=(6.4, 4.4 if below else 2.8), layout="constrained")
    mosaic: Any = [[lead] * len(below)] * 2 + [below] if below else [[lead]]
    for metric, axes in figure.subplot_mosaic(mosaic).items():
        for name, style in ((metric, "-"), (f"eval_{metric}", "o--"))[: 2 if metric == lead else 1]:
            if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
                axes.plot(*zip(*points, strict=True), style, label=name)
                axes.legend(frameon=False, loc="lower right" if metric == "reward" else "upper right")
        axes.set(xlabel="step", xlim=(0, 1.02 * steps))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="png")
    return f'<img alt="the {lead}" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
