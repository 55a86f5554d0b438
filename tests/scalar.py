"""The least that can be trained, for tests of what the loop decides. It compiles in a moment."""

import jax.numpy as jnp
from flax import nnx

from meshrun.trainer.tasks import Loss, Pretrain


class Level(nnx.Module):
    """One number, stored as many so that a mesh can split it and damage to a file can hit it."""

    def __init__(self, config, *, rngs):
        self.parts = nnx.Param(jnp.sin(jnp.arange(4096.0)).reshape(64, 64))


class Mean(Pretrain):
    """Learns the mean of the targets."""

    def loss(self, model, batch, keys):
        level = 10 * jnp.tanh(model.parts[...]).mean()
        errors = (level - batch["targets"] / 32) ** 2
        return Loss((batch["weights"] * errors).sum(), batch["weights"].sum(), {})
