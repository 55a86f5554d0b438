"""Dynamic loss scaling (arXiv:1710.03740), which keeps float16's gradients between underflow and overflow."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

_FIRST, _LARGEST = 2.0**15, 2.0**24
GROWTH_STEPS = 1000


class LossScale(NamedTuple):
    """Every state has one, so that a run can change its precision when it resumes."""

    value: Float[Array, ""]
    calm_steps: Int[Array, ""]

    @classmethod
    def first(cls) -> "LossScale":
        return cls(jnp.float32(_FIRST), jnp.int32(0))

    def after(self, overflowed: Bool[Array, ""]) -> "LossScale":
        grow = self.calm_steps + 1 == GROWTH_STEPS
        value = self.value * jnp.where(overflowed, 0.5, jnp.where(grow, 2, 1))
        return LossScale(jnp.clip(value, 1, _LARGEST), jnp.where(overflowed | grow, 0, self.calm_steps + 1))
