"""The loss over whole evaluation sets, and benchmarks' scores during training."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..configs.data import SYNTHETIC
from ..corpus import Corpus
from ..inference.harness import Benchmarks
from ..inference.model import Model
from ..journal.lines import BENCHMARK
from ..models.sharded import OTHERS
from ..models.trees import Params, overlaid
from .data.loader import EvalBatches
from .data.source import BatchSource
from .objective import TEXT_BYTES, Objective
from .rollouts.source import make_batch_source
from .tasks import SFT, Distill, HostBatch, Loss, Pretrain, Task
from .tasks.metrics import is_metric, on_the_host
from .text_bytes import TextBytes, text_bytes


def evaluate(
    objective: Objective,
    params: Params,
    frozen: Params,
    corpus: Corpus,
    on_batch: Callable[[jax.Array], None] = lambda _: None,
    batch_source: BatchSource | None = None,
) -> dict[str, Any]:
    """`loss`, `tokens`, `bits_per_byte` and the task's own figures, over all sets and under `sets` for each."""
    texts, sets = _texts(objective.task, corpus), {}
    batches_of = (batch_source or make_batch_source(objective, corpus.tokenizer)).batches
    for name in corpus.eval:
        source, losses = EvalBatches(objective.task, corpus, name), []
        read, shapes, numbers = source.read, objective.batch_shapes, range(len(source))
        if name in texts and (sizes := text_bytes(corpus.tokenizer)):
            read, shapes = _counting(sizes, source), shapes | {TEXT_BYTES: shapes["weights"]}
        with contextlib.closing(
            batches_of(read, numbers, lambda: (params, frozen), False, shapes)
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


def benchmark_metrics(
    benchmarks: Benchmarks, model: Model, params: Params, frozen: Params, on_progress: Callable[[], None]
) -> dict[str, float]:
    """For `metrics.jsonl`: `benchmark/TASK/METRIC`. `model` keeps its compiled programs, but not the weights."""
    # Without adapters, what is frozen is a reference.
    base = {k: v for k, v in frozen.items() if model.served.model.config.model.lora and k != OTHERS}
    model.weights = model.served.prepare(overlaid(base, params))
    try:
        scores = benchmarks.run(model, on_progress)
    finally:
        model.weights = {}
    return {
        f"{BENCHMARK}{task}/{name}": math.nan if value is None else value
        for task, each in scores.items()
        for name, value in each.items()
    }


def _texts(task: Task, corpus: Corpus) -> set[str]:
    """The sets whose loss is the negative log-likelihood of a known text."""
    kind, data = type(task), task.config.data
    next_token = kind.loss is Pretrain.loss and kind.example in (Pretrain.example, SFT.example)
    next_token |= kind.loss is Distill.loss and not task.config.task.on_policy
    if not next_token or corpus.tokenizer.eos_id < 0:
        return set()
    sources = data.train_sources if data.held_out else data.eval_sources
    return {name for name, source in zip(corpus.eval, sources, strict=False) if source.path != SYNTHETIC}


def _counting(sizes: TextBytes, source: EvalBatches) -> Callable[[int, Sequence[int]], HostBatch]:
    def read(number: int, rows: Sequence[int]) -> HostBatch:
        batch = source.read(number, rows)
        counts = sizes.of(batch["targets"], batch["tokens"]).astype(np.float32)
        return batch | {TEXT_BYTES: batch["weights"] * counts}

    return read


def _summary(losses: list[Loss]) -> dict[str, Any]:
    size = sum(float(each.metrics.get(TEXT_BYTES, math.nan)) for each in losses)
    losses = [
        each._replace(metrics={k: v for k, v in each.metrics.items() if k != TEXT_BYTES}) for each in losses
    ]
    total, weight, metrics = on_the_host(*losses)
    sums = {"loss": total} | {
        name: value for name, value in metrics.items() if not is_metric(value) and not value.ndim
    }
    means = {name: float(value / weight) if weight else math.nan for name, value in sums.items()}
    means |= {name: value.result() for name, value in metrics.items() if is_metric(value)}
    if size > 0:  # It is NaN if one of the sets is no text.
        means["bits_per_byte"] = float(total / size / math.log(2))
    return means | {"tokens": round(weight)}
