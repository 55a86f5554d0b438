"""Timings that a busy machine doesn't spoil."""

import time
from collections.abc import Callable

import jax
from jaxtyping import Array

_TRIALS = 5


def best_time(step: Callable[[Array], Array], x: Array, calls: int) -> tuple[float, Array, int]:
    """Seconds for one `x = step(x)`, the final `x`, and the steps taken. Noise only ever adds time."""
    times = []
    for _ in range(_TRIALS):  # The first also compiles, and so is not the best.
        began = time.perf_counter()
        for _ in range(calls):  # Queued without waiting, so that an accelerator never idles for Python.
            x = step(x)
        jax.block_until_ready(x)
        times.append((time.perf_counter() - began) / calls)
    return min(times), x, _TRIALS * calls
