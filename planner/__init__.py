"""Arithmetic on a config: parameters, FLOPs, memory, time and cost. Nothing here imports JAX."""

from collections.abc import Sequence

from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.loading import require_config
from .chips import catalogue, chip_named, parse_on
from .cluster import Cluster
from .question import Question
from .table import Plans

__all__ = ["Plans", "plan"]


def plan(
    config: RunConfig, on: str | Sequence[str], *, tokens: float | None = None, keep_layout: bool = False
) -> Plans:
    """`meshrun plan`, with a plan for each cluster in `on`, such as `h100:512`."""
    require_config(config)
    if tokens is not None and (isinstance(tokens, str) or not 1 <= tokens <= 1e20):
        raise InputError(f"tokens={tokens!r} is not a number from 1 to 1e20. Write it as 15e12.")
    question, wanted = (
        Question(config.sized(), tokens or config.run.tokens, keep_layout),
        map(parse_on, [on] if isinstance(on, str) else on),
    )
    return Plans(question.plan_on(Cluster.of(chip_named(name, catalogue()), count)) for name, count in wanted)
