"""How often a job fails, and how often it should therefore save."""

import math

from .chips import Chip

# Small jobs end for reasons other than their chips: pre-emption, a closed laptop.
_LONGEST = 24 * 3600


def seconds_between_failures(chips: int, restarts: int = 0, seconds: float = 0) -> float:
    """What the number of chips suggests, or the run's own record where that is worse."""
    expected = min(Chip.model_fields["hours_between_failures"].default * 3600 / chips, _LONGEST)
    return min(expected, seconds / restarts) if restarts else expected


def best_interval(save_seconds: float, between_failures: float) -> float:
    """Young's formula (1974): saving then costs as much time as failures do."""
    return math.sqrt(2 * save_seconds * between_failures)
