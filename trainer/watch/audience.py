"""Everyone who hears of a logged step: the journal, the trackers, the screen and the user's callback."""

import contextlib
import sys
from collections.abc import Callable

from ...journal import Journal
from ...journal.ledger import Ledger
from ...journal.lines import Row
from ...journal.trackers import Trackers
from .. import hosts
from ..environment import in_notebook
from ..progress import say
from ..start import Start
from .cell import Cell
from .gauges import Gauges
from .screens import Lines, LiveLine


class Audience(contextlib.ExitStack):
    def __init__(
        self, start: Start, journal: Journal, ledger: Ledger, callback: Callable[[Row], None]
    ) -> None:
        super().__init__()
        self._journal, self._callback = journal, callback
        self._trackers = None
        if hosts.is_leader():
            self._trackers = self.enter_context(Trackers(start.folder, start.config, say))
        self._gauges = self.enter_context(contextlib.closing(Gauges(start.config, ledger)))
        self._screen = self.enter_context(contextlib.closing(_screen(start)))

    def rewind(self, step: int) -> None:
        """The run goes on from this step."""
        self._screen.rewind(step)
        if self._trackers:
            self._trackers.rewind(step)

    def log(self, step: int, values: Row, step_seconds: float, data_wait_seconds: float) -> None:
        row = {"step": step} | values | self._gauges.read(step, step_seconds, data_wait_seconds)
        self._journal.metrics(row)
        if self._trackers:
            self._trackers.metrics(row)
        self._screen.show(row)
        self._callback(dict(row))


def _screen(start: Start) -> Lines:
    steps = start.config.run.steps
    if hosts.is_leader() and in_notebook():
        return Cell(steps, start.folder)
    return LiveLine(steps) if hosts.is_leader() and sys.stderr.isatty() else Lines(steps)
