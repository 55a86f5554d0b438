from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Float, Key

from ...configs import RunConfig
from ...models.context import Compute

type Batch = dict[str, Any]


class Loss(NamedTuple):
    """Sums, which the step divides by `weight` once, after adding up all microbatches and shards."""

    total: Float[Array, ""]
    weight: Float[Array, ""]
    metrics: dict[str, Float[Array, "..."]]

    @property
    def objective(self) -> Float[Array, ""]:
        """What training lowers: metrics named `*_loss` count too, though they are logged apart."""
        return sum((value for name, value in self.metrics.items() if name.endswith("_loss")), self.total)


class Task(ABC):
    def __init__(self, config: RunConfig, compute: Compute) -> None:
        self.config, self.compute = config, compute

    @abstractmethod
    def batch_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """A global batch, rows first."""

    @abstractmethod
    def loss(self, model: Any, batch: Batch, keys: Key[Array, " batch"] | None) -> Loss:
        """`keys` has one random key for each row in training, and is None in evaluation."""
