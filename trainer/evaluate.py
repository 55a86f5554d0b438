"""The loss over whole evaluation sets."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ..corpus import Corpus
from ..models.trees import Params
from .data.loader import EvalBatches, prefetch
from .objective import Objective
from .tasks import Loss


def evaluate(
    objective: Objective,
    params: Params,
    frozen: Params,
    corpus: Corpus,
    on_batch: Callable[[jax.Array], None] = lambda _: None,
) -> dict[str, Any]:
    """`loss`, `tokens` and the task's own figures, over all sets together and under `sets` for each."""
    config, sets = objective.model.config, {}
    for name in corpus.eval:
        source, losses = EvalBatches(objective.task, corpus, name), []
        numbers = range(len(source))[: config.eval.batches]
        with contextlib.closing(
            prefetch(source.read, numbers, objective.batch_shapes, config.data)
        ) as batches:
            for batch in batches:
                losses.append(objective.eval_step(params, batch, frozen))
                on_batch(losses[-1].total)
        sets[name] = jax.device_get(losses)
    overall = _summary([loss for losses in sets.values() for loss in losses])
    return overall | {"sets": {name: _summary(losses) for name, losses in sets.items()}}


def as_metrics(result: dict[str, Any]) -> dict[str, float]:
    """For `metrics.jsonl`: `eval_loss` and the like, and with several sets also `eval_loss/NAME`."""
    sets = result["sets"] if len(result["sets"]) > 1 else {}
    named = {"": result} | {f"/{name}": one for name, one in sets.items()}
    return {
        f"eval_{key}{name}": one[key]
        for name, one in named.items()
        for key in one
        if key not in ("tokens", "sets")
    }


def _summary(losses: list[Loss]) -> dict[str, Any]:
    total, weight, metrics = jax.tree.map(lambda *each: np.sum(each, 0, np.float64), *losses)
    sums = {"loss": total} | {name: value for name, value in metrics.items() if not value.ndim}
    return {name: float(value / weight) if weight else math.nan for name, value in sums.items()} | {
        "tokens": round(weight)
    }
