"""What the Pallas kernels for NVIDIA GPUs share. They go through Triton, which JAX's CUDA plugin holds."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array

from ...runtime.annotations import stating_flops

_FLOPS_A_NANOSECOND = 400_000
# It is given while a program is lowered, long after any call of ours, and a user can do nothing about it.
warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated", DeprecationWarning)


class Gpu(NamedTuple):
    capability: float
    """0 stands for Pallas's interpreter, on a CPU."""

    @property
    def roomy(self) -> bool:
        """Whether a program gets over 160 KB of shared memory, as on the A100, H100 and B200, or under 100."""
        return self.capability <= 8 or 9 <= self.capability < 11


class Tiling(NamedTuple):
    block: tuple[int, ...]
    warps: int
    stages: int


def triton_call(kernel: Any, gpu: Gpu, tiling: Tiling, *, flops: float, **layout: Any) -> Callable[..., Any]:
    params = pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
    call = pl.pallas_call(kernel, compiler_params=params, interpret=not gpu.capability, **layout)

    def annotated(*args: Any) -> Any:
        # XLA's scheduler would take a kernel to need no time, and hide no collective behind it.
        with stating_flops(flops), set_xla_metadata(latency_metadata=round(flops / _FLOPS_A_NANOSECOND)):
            return call(*args)

    return annotated


def matmul(a: Array, b: Array, contracted: tuple[int, int] = (1, 0)) -> Array:
    wide = jnp.int32 if jnp.issubdtype(a.dtype, jnp.integer) else jnp.float32
    return jax.lax.dot_general(
        a, b, ((contracted[:1], contracted[1:]), ((), ())), preferred_element_type=wide
    )
