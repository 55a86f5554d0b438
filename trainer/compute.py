"""Chooses precision, kernels and scanning from the mesh's devices, unless the config says."""

import jax.numpy as jnp

from ..configs import RunConfig
from ..models.context import Compute
from ..sharding.layout import Layout

# XLA's CPU back end runs straight-line code faster than a loop, but compiles it layer by layer.
_DEEPEST_UNROLLED = 12


def choose_compute(config: RunConfig, layout: Layout) -> Compute:
    step, on_cpu = config.step, layout.device.platform == "cpu"
    precision = step.precision if step.precision != "auto" else "f32" if on_cpu else "bf16"
    return Compute(
        dtype={"f32": jnp.float32, "bf16": jnp.bfloat16}[precision],
        attention="xla" if step.attention == "auto" else step.attention,
        remat=step.remat,
        scan=step.scan if step.scan is not None else not on_cpu or config.model.layers > _DEEPEST_UNROLLED,
    )
