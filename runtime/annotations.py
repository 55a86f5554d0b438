"""Marks in the compiled text and in traces, for what `meshrun compile` and the profiler could not otherwise see."""

from typing import Any

import jax

# Spans of the host's time. A pause, to evaluate, save or check the chips, is no part of a step.
STEP, DATA, PAUSE, END = "train", "wait for data", "pause", "end of the profile"


def stating_flops(flops: float, kernel: str = "") -> Any:
    """For each call of a kernel within it, or of those whose name has `kernel` in it."""
    return jax.named_scope(f"flops{kernel}={flops:.0f}")


def stating_trips(trips: float) -> Any:
    """For a loop whose length is known only as it runs: the usual one."""
    return jax.named_scope(f"trips={trips:.3f}")
