"""Notices a loss spike.

The statistics live in the state, so a spike begins at the same step whatever `log.every` is, and across restarts.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..checkpointing.anomalies import LossSpike
from ..configs.run import RecoveryConfig

_MEMORY = 20  # Steps that the averages span, and that pass before any is trusted.
_NOISES = 8
_SHARE = 0.1  # Of the loss itself, for one that is not in nats.


class LossStats(NamedTuple):
    level: Float[Array, ""]
    noise: Float[Array, ""]
    # The lowest level so far. A loss that creeps up would take a moving average along with it.
    best: Float[Array, ""]
    seen: Int[Array, ""]
    # How many of the latest steps in a row were suspect, and how many were not finite and so changed nothing.
    suspect: Int[Array, ""]
    skipped: Int[Array, ""]
    # The first step of the first stretch that outlasted the patience, or 0.
    onset: Int[Array, ""]

    @classmethod
    def first(cls) -> "LossStats":
        return cls(*map(jnp.float32, (0, 0, 0)), *map(jnp.int32, (0, 0, 0, 0)))

    def after(
        self, step: Int[Array, ""], loss: Float[Array, ""], finite: Bool[Array, ""], config: RecoveryConfig
    ) -> "LossStats":
        settled = self.seen >= _MEMORY
        margin = jnp.maximum(
            jnp.maximum(_NOISES * self.noise, _SHARE * abs(self.best)), config.spike or jnp.inf
        )
        bad = ~finite | (settled & (loss > self.best + margin))
        suspect = jnp.where(bad, self.suspect + 1, 0)

        # A suspect loss teaches the averages nothing. Nor does a batch without targets, whose loss is 0.
        counts = ~bad & (loss != 0)
        error = jnp.where(counts, loss - self.level, 0)
        rate = counts / jnp.minimum(self.seen + 1, _MEMORY)
        level = self.level + rate * error
        return LossStats(
            level=level,
            # Only rises count, or a loss that falls steeply would pass for a noisy one.
            noise=self.noise + rate * (2 * jnp.maximum(error, 0) * (self.seen > 0) - self.noise),
            best=jnp.where(settled, jnp.minimum(self.best, level), level),
            seen=jnp.minimum(self.seen + counts, _MEMORY),
            suspect=suspect,
            skipped=jnp.where(finite, 0, self.skipped + 1),
            onset=jnp.where((self.onset == 0) & (suspect >= config.patience), step - suspect + 1, self.onset),
        )

    def check(self, step: int, last: int) -> None:
        """On the host."""
        if self.onset:
            raise LossSpike(int(self.onset), finite=bool(self.skipped <= step - self.onset))
        if self.skipped and step == last:  # No later step will show whether the weights are at fault.
            raise LossSpike(step - int(self.skipped) + 1, finite=False)

    def forgetting(self, now: Bool[Array, ""]) -> "LossStats":
        """For when the loss has a reason to jump, such as new data."""
        return self._replace(seen=jnp.where(now, 0, self.seen))
