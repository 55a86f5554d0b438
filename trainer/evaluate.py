"""The loss over whole evaluation sets."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ..corpus import Tokens
from ..models.blueprint import Params
from .data.batches import EvalBatches
from .data.feed import feed
from .program import Program


def evaluate(
    program: Program,
    params: Params,
    sets: Mapping[str, Tokens],
    eos_id: int,
    most_batches: int | None,
    on_batch: Callable[[jax.Array], None] = lambda _: None,
) -> dict[str, Any]:
    """`loss` and `tokens` over all sets together, and under `sets` for each."""
    data, sums = program.config.data, {}
    for name, tokens in sets.items():
        source = EvalBatches(data, tokens, eos_id)
        with feed(source.read, range(len(source))[:most_batches], program.batch, data) as batches:
            losses = []
            for batch in batches:
                losses.append(program.eval_step(params, batch))
                on_batch(losses[-1].total)
        losses = jax.device_get(losses)
        sums[name] = math.fsum(loss.total for loss in losses), math.fsum(loss.weight for loss in losses)
    overall = _summary(*map(math.fsum, zip(*sums.values(), strict=True)))
    return overall | {"sets": {name: _summary(*pair) for name, pair in sums.items()}}


def _summary(total: float, weight: float) -> dict[str, Any]:
    return {"loss": total / weight if weight else math.nan, "tokens": round(weight)}
