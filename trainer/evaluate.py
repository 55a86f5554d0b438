"""The loss over whole evaluation sets."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..corpus import Corpus
from ..models.blueprint import Params
from .data.batches import EvalBatches
from .data.feed import feed
from .program import Program
from .tasks import Loss


def evaluate(
    program: Program,
    params: Params,
    frozen: Params,
    corpus: Corpus,
    on_batch: Callable[[jax.Array], None] = lambda _: None,
) -> dict[str, Any]:
    """`loss`, `tokens` and the task's own figures, over all sets together and under `sets` for each."""
    config, sets = program.config, {}
    for name in corpus.eval:
        source, losses = EvalBatches(program.step.task, corpus, name), []
        with feed(
            source.read, range(len(source))[: config.eval.batches], program.batch, config.data
        ) as batches:
            for batch in batches:
                losses.append(program.eval_step(params, batch, frozen))
                on_batch(losses[-1].total)
        sets[name] = jax.device_get(losses)
    overall = _summary([loss for losses in sets.values() for loss in losses])
    return overall | {"sets": {name: _summary(losses) for name, losses in sets.items()}}


def _summary(losses: list[Loss]) -> dict[str, Any]:
    total, weight, metrics = jax.tree.map(lambda *each: np.sum(each, 0, np.float64), *losses)
    sums = {"loss": total} | {name: value for name, value in metrics.items() if not value.ndim}
    return {name: float(value / weight) if weight else math.nan for name, value in sums.items()} | {
        "tokens": round(weight)
    }
