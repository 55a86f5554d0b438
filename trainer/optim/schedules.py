"""Learning rates, as a function of the updates already made."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from ...common.errors import InputError
from ...common.plugins import call_plugin, is_plugin_name
from ...configs.optimizer import OptimizerConfig


class Rates(NamedTuple):
    """An argument of the compiled step, so that runs which differ only in these share it."""

    lr: Float[Array, ""]
    scales: Float[Array, " groups"]


def make_schedule(config: OptimizerConfig, run_steps: int) -> optax.Schedule:
    config = config.over(run_steps)
    peak, floor = config.lr, min(config.min_lr, config.lr)
    end, warmup_steps = config.decay_steps or run_steps, int(config.warmup_steps)
    if is_plugin_name(config.schedule):
        return _custom_schedule(config)
    span = max(end - warmup_steps, 1)
    match config.schedule:
        case "constant":
            after = optax.constant_schedule(peak)
        case "cosine":
            after = optax.cosine_decay_schedule(peak, span, alpha=floor / peak if peak else 0)
        case "linear":
            after = optax.linear_schedule(peak, floor, span)
        case _:  # Warm-up, stable, decay.
            fall = min(max(round(config.cooldown * end), 1), span)
            after = optax.linear_schedule(peak, floor, fall, transition_begin=span - fall)
    warmup = optax.linear_schedule(0, peak, max(warmup_steps, 1))
    joined = optax.join_schedules([warmup, after], [warmup_steps])
    return lambda step: jnp.maximum(joined(step), 0)  # Rounding would take a fall to 0 just below it.


def _custom_schedule(config: OptimizerConfig) -> Any:
    schedule = call_plugin(config.schedule, "optimizer.schedule", "the optimizer section", config)
    if not callable(schedule):
        raise InputError(
            f"optimizer.schedule={config.schedule} returned a {type(schedule).__name__}. Return a function from "
            "the step to the learning rate, as Optax's schedules are."
        )
    return schedule
