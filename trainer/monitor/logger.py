"""Sends each logged step to the journal, the trackers, the screen and the user's callback."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from ...journal import Journal
from ...journal.goodput import GoodputTracker
from ...journal.lines import Row
from ...journal.trackers import Trackers
from ...runtime import hosts
from ...runtime.console import in_notebook, say, unheard
from ..plan import RunPlan
from ..tasks.metrics import Metric, is_metric, on_the_host
from ..tasks.samples import Sample
from .cell import Cell
from .completions import examples
from .gauges import Gauges
from .screens import Lines, LiveLine


class MetricsLogger(contextlib.ExitStack):
    def __init__(
        self,
        plan: RunPlan,
        journal: Journal,
        goodput: GoodputTracker,
        callback: Callable[[Row], object] | None,
        stop: Callable[[], None],
    ) -> None:
        """If `callback` raises, `stop` is called, and the error waits in `callback_error` until the run has saved."""
        super().__init__()
        self._journal, self._callback, self._stop = journal, callback, stop
        self.callback_error: Exception | None = None
        self._plan, self._samples = plan, dict[int, Sequence[Sample]]()
        self.unlogged: dict[str, Metric] = {}
        """The task's sums, means and maxima, over the steps since the last line."""
        self._trackers = None
        if hosts.is_leader():
            self._trackers = self.enter_context(Trackers(plan.folder, plan.config, say))
        self._gauges = self.enter_context(contextlib.closing(Gauges(plan.config, goodput)))
        self._screen = self.enter_context(contextlib.closing(_screen(plan)))

    def rewind(self, step: int) -> None:
        """The run goes on from this step."""
        self.unlogged = {}
        self._screen.rewind(step)
        if self._trackers:
            self._trackers.rewind(step)

    def note_samples(self, step: int, samples: Sequence[Sample]) -> None:
        """A step may be logged only once the next has sampled."""
        self._samples = {step - 1: self._samples.get(step - 1, ()), step: samples}

    def note_metrics(self, metrics: dict[str, Any]) -> None:
        """Of every step, logged or not."""
        if new := {name: each for name, each in metrics.items() if is_metric(each)}:
            self.unlogged = on_the_host(*filter(None, [self.unlogged, new]))

    def log(self, step: int, values: Row, step_seconds: float, data_wait_seconds: float) -> None:
        values, self.unlogged = values | {name: each.result() for name, each in self.unlogged.items()}, {}
        if samples := self._samples.pop(step, None):
            values = {"completion_length": fmean(len(each.completion.tokens) for each in samples)} | values
        row = {"step": step} | values | self._gauges.read(step, step_seconds, data_wait_seconds)
        self._journal.metrics(row)
        if shown := examples(samples, self._plan.config, self._plan.corpus.tokenizer) if samples else []:
            self._journal.rollouts(step, shown)
        if self._trackers:
            self._trackers.metrics(row)
        with unheard():
            self._screen.show(row, shown)
        if self._callback and not self.callback_error:
            try:
                self._callback(dict(row))
            except Exception as error:
                self.callback_error = error
                self._stop()


def _screen(plan: RunPlan) -> Lines:
    steps = plan.config.run.steps
    if hosts.is_leader() and in_notebook():
        return Cell(steps, plan.folder)
    with unheard():
        if hosts.is_leader() and sys.stderr.isatty():
            return LiveLine(steps)
    return Lines(steps)
