"""Learning rates, as a function of the updates already made."""

import optax

from ..configs.optimizer import OptimizerConfig


def make_schedule(config: OptimizerConfig, run_steps: int) -> optax.Schedule:
    peak, floor = config.lr, min(config.min_lr, config.lr)
    end = config.decay_steps or run_steps
    span = max(end - config.warmup_steps, 1)
    match config.schedule:
        case "constant":
            after = optax.constant_schedule(peak)
        case "cosine":
            after = optax.cosine_decay_schedule(peak, span, alpha=floor / peak if peak else 0)
        case "linear":
            after = optax.linear_schedule(peak, floor, span)
        case "wsd":
            fall = min(max(round(config.cooldown * end), 1), span)
            after = optax.linear_schedule(peak, floor, fall, transition_begin=span - fall)
    warmup = optax.linear_schedule(0, peak, max(config.warmup_steps, 1))
    return optax.join_schedules([warmup, after], [config.warmup_steps])
