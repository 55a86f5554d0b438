"""When a tier saves next. Hosts' clocks differ, so the leader turns times into steps for all."""

import math
import time

from ..configs.run import seconds_in
from ..planner.totals import best_interval


class SaveSchedule:
    def __init__(self, every: int | str, step: int, between_failures: float) -> None:
        self._every, self._between_failures = every, between_failures
        self._blocked, self._seconds = 1.0, 0.0  # A guess, until a save has been measured.
        self.restart(step)

    def restart(self, step: int) -> None:
        self._step, self._saved_at, self.retry_at = step, time.monotonic(), 0.0
        self.next_step = self._multiple() if isinstance(self._every, int) else math.inf

    def measured(self, blocked: float, seconds: float) -> None:
        self._blocked, self._seconds = blocked, seconds

    def propose(self, step: int, step_seconds: float) -> float:
        """The step of the next save, by this host's clock. Any up to `step` means now."""
        if isinstance(self._every, int) and not self.retry_at:
            return self._multiple()
        due_at = self.retry_at or self._saved_at + self.interval()
        return max(step + math.ceil((due_at - time.monotonic()) / step_seconds), self._step + 1)

    def interval(self) -> float:
        # Writing takes the hosts' processors and links from the steps, so it may fill a fifth of the time.
        automatic = max(best_interval(self._blocked, self._between_failures), 5 * self._seconds)
        return automatic if self._every == "auto" else seconds_in(str(self._every)) or 0

    def _multiple(self) -> int:
        return (self._step // int(self._every) + 1) * int(self._every)
