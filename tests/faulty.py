"""Models and tasks that go wrong on purpose. A comment marks each line that is to be blamed."""

import jax
import jax.numpy as jnp
import optax

from meshrun.models import MLP, Llama
from meshrun.trainer.tasks import Loss, Pretrain


class FaultyMLP(MLP):
    def __init__(self, config, rngs):
        super().__init__(config, jax.nn.silu, bias=False, rngs=rngs)
        self.fault, self.layer = config.options["fault"], int(config.options["layer"])

    def __call__(self, x, context):
        y, metrics = super().__call__(x, context)
        here = context.layer == self.layer
        # Neither of these reaches the loss or a gradient.
        y += 0 * jax.nn.softmax(jnp.where(jnp.arange(y.shape[-1]) > 0, y, -jnp.inf))
        y += jnp.where(y > 1e9, jax.lax.stop_gradient(jnp.log(y - 1e9)), 0)
        if self.fault == "forward":
            y *= jnp.log(jnp.abs(y) + jnp.where(here, -1, 1))  # forward
        if self.fault == "backward":
            y += jnp.sqrt(jnp.where(here, 0, 1) * (1 + y**2))  # backward
        if self.fault == "overflow":
            y += jnp.exp(jnp.abs(y) + jnp.where(here, 100, 0))  # overflow
        return y, metrics


class Faulty(Llama):
    def make_mlp(self, config, rngs):
        return FaultyMLP(config, rngs)


class Poisoned(Pretrain):
    """Not finite for any batch that has the document `!`."""

    def loss(self, model, batch, keys):
        loss = super().loss(model, batch, keys)
        poison = jnp.log(1.0 - 2 * (batch["tokens"] == ord("!")).any())  # task
        return Loss(loss.total * (1 + poison), loss.weight, {})


def breaks_at_3(learning_rate):
    def factor(count):
        return -learning_rate(count) / (2.0 - count)  # update

    return optax.scale_by_schedule(factor)
