"""A task's metrics that say how they combine: over microbatches, devices, steps and evaluation batches."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from ...common.errors import InputError

# What the step and the gauges log.
RESERVED = (
    *("step", "loss", "grad_norm", "lr", "loss_scale", "tokens", "step_seconds", "tokens_per_s", "mfu"),
    *("data_wait_seconds", "memory_gib", "elapsed_seconds", "cost_usd", "energy_kwh", "seconds_left"),
)


class Sum(NamedTuple):
    """Of all the elements."""

    values: Any

    def reduced(self, axis: int | None = None) -> "Sum":
        return Sum(self.values.sum(axis))

    def result(self) -> float:
        return float(self.values)


class Mean(NamedTuple):
    """The sum of all of `total` over that of all of `count`."""

    total: Any
    count: Any  # pyright: ignore[reportIncompatibleMethodOverride]

    def reduced(self, axis: int | None = None) -> "Mean":
        return Mean(self.total.sum(axis), self.count.sum(axis))

    def result(self) -> float:
        return float(self.total) / float(self.count) if self.count else math.nan


class Max(NamedTuple):
    """Of all the elements."""

    values: Any

    def reduced(self, axis: int | None = None) -> "Max":
        return Max(self.values.max(axis))

    def result(self) -> float:
        return float(self.values)


type Metric = Sum | Mean | Max


def is_metric(node: object) -> bool:
    return isinstance(node, Sum | Mean | Max)


def as_scalars(metrics: dict[str, Any]) -> dict[str, Any]:
    """As a task has returned them. A plain array keeps its shape."""
    if taken := [name for name in RESERVED if is_metric(metrics.get(name))]:
        raise InputError(f"The task has a metric `{taken[0]}`, a name that meshrun logs itself. Rename it.")
    return _each(lambda x: x, lambda x: type(x)(*(jnp.asarray(y, jnp.float32) for y in x)).reduced(), metrics)


def empty(shapes: PyTree) -> PyTree:
    """What changes nothing when it is `combined`."""

    def nothing(metric: Metric) -> Metric:
        return jax.tree.map(lambda x: jnp.full_like(x, -jnp.inf if isinstance(metric, Max) else 0), metric)

    return _each(jnp.zeros_like, nothing, shapes)


def combined(first: PyTree, second: PyTree) -> PyTree:
    """Plain arrays add up."""
    return _each(jnp.add, lambda *both: _stacked(jnp.stack, both).reduced(0), first, second)


def over_first_axis(stacked: PyTree) -> PyTree:
    return _each(lambda x: x.sum(0), lambda x: x.reduced(0), stacked)


def on_the_host(*trees: PyTree) -> PyTree:
    """All of them combined, in float64."""
    return over_first_axis(_stacked(lambda each: np.array(each, np.float64), jax.device_get(trees)))


def _stacked(stack: Callable[..., Any], trees: tuple[PyTree, ...]) -> PyTree:
    return jax.tree.map(lambda *each: stack(each), *trees)


def _each(of_arrays: Callable[..., Any], of_metrics: Callable[..., Any], *trees: PyTree) -> PyTree:
    return jax.tree.map(
        lambda *each: (of_metrics if is_metric(each[0]) else of_arrays)(*each), *trees, is_leaf=is_metric
    )
