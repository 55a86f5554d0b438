"""Progress in a notebook's cell: a bar, the latest line and a plot of the loss, redrawn in place."""

import base64
import html
import importlib.util
import io
import time

from ...journal import RunFolder
from ...journal.lines import Row
from .screens import Lines, progress_line

_PAUSE_SECONDS = 2
_PAUSE_IN_DRAWINGS = 30  # The devices wait while the plot is drawn.


class Cell(Lines):
    def __init__(self, steps: int, folder: RunFolder) -> None:
        from IPython.display import DisplayHandle

        super().__init__(steps)
        self._rows, self._handle, self._next_at = folder.metrics(), DisplayHandle(), 0.0
        self._latest: Row | None = None

    def rewind(self, step: int) -> None:
        self._rows = [row for row in self._rows if row["step"] <= step]

    def show(self, row: Row) -> None:
        self._rows.append(row)
        self._latest = row
        if time.monotonic() >= self._next_at:
            self._draw(row)

    def close(self) -> None:
        if self._latest:
            self._draw(self._latest)

    def _draw(self, last: Row) -> None:
        began = time.monotonic()
        page = (
            f'<progress value="{last["step"]}" max="{self.steps}" style="width: 640px; max-width: 100%"></progress>'
            f"<pre>{html.escape(line := progress_line(last, self.steps))}</pre>{_plot(self._rows, self.steps)}"
        )
        send = self._handle.update if self._next_at else self._handle.display
        send({"text/html": page, "text/plain": line}, raw=True)
        self._next_at = began + max(_PAUSE_SECONDS, _PAUSE_IN_DRAWINGS * (time.monotonic() - began))


def _plot(rows: list[Row], steps: int) -> str:
    if not importlib.util.find_spec("matplotlib"):
        return "<p>For a plot of the loss, install meshrun's <code>notebook</code> extra.</p>"
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 2.8), layout="constrained")
    axes = figure.subplots()
    for name, style in (("loss", "-"), ("eval_loss", "o--")):
        if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), style, label=name)
            axes.legend(frameon=False, loc="upper right")
    axes.set(xlabel="step", xlim=(0, 1.02 * steps))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="png")
    return f'<img alt="the loss" src="data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}">'
