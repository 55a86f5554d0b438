"""What a run carries from step to step."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from ..models.trees import Params
from .loss_stats import LossStats

_FIRST, _LARGEST = 2.0**15, 2.0**24
GROWTH_STEPS = 1000


class LossScale(NamedTuple):
    """Dynamic loss scaling (arXiv:1710.03740), which keeps float16's gradients between underflow and overflow.

    Every state has one, so that a run can change its precision when it resumes.
    """

    value: Float[Array, ""]
    calm_steps: Int[Array, ""]

    @classmethod
    def first(cls) -> "LossScale":
        return cls(jnp.float32(_FIRST), jnp.int32(0))

    def after(self, overflowed: Bool[Array, ""]) -> "LossScale":
        grow = self.calm_steps + 1 == GROWTH_STEPS
        value = self.value * jnp.where(overflowed, 0.5, jnp.where(grow, 2, 1))
        return LossScale(jnp.clip(value, 1, _LARGEST), jnp.where(overflowed | grow, 0, self.calm_steps + 1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """Data and random keys follow from `step`. The fields' names are those in checkpoints."""

    step: Int[Array, ""]
    params: Params
    opt_state: optax.OptState
    health: LossStats
    loss_scale: LossScale
    ema: Params = None
    """With `optimizer.ema`, the moving average of `params`."""

    @property
    def suspect(self) -> bool:
        return bool(self.health.suspect)

    def expecting_a_jump(self) -> Self:
        return dataclasses.replace(self, health=self.health._replace(seen=self.health.seen * 0))
