from dataclasses import dataclass

import jax
import optax
from jaxtyping import Array, Int

from ..models.blueprint import Params
from .loss_scale import LossScale
from .recovery.health import Health


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """All that a run carries from step to step. Data and random keys follow from `step`."""

    step: Int[Array, ""]
    params: Params
    opt_state: optax.OptState
    health: Health
    loss_scale: LossScale
