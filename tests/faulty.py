"""Models and tasks that go wrong on purpose. A comment marks each line that is to be blamed."""

from pathlib import Path

import jax
import jax.numpy as jnp
import optax

from meshrun.models import MLP, Llama
from meshrun.trainer.tasks import Loss
from tests.scalar import Mean
from tests.support import tiny


class FaultyMLP(MLP):
    def __init__(self, config, rngs):
        super().__init__(config, jax.nn.silu, bias=False, rngs=rngs)
        self.fault, self.layer = config.options["fault"], int(config.options["layer"])

    def __call__(self, x, context):
        y, metrics = super().__call__(x, context)
        here = context.layer == self.layer
        # Neither of these reaches the loss or a gradient.
        y += 0 * jax.nn.softmax(jnp.where(jnp.arange(y.shape[-1]) > 0, y, -jnp.inf))
        y += jnp.where(y > 6e4, jax.lax.stop_gradient(jnp.log(y - 6e4)), 0)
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


class Poisoned(Mean):
    """Not finite for any batch that has a `!`."""

    def loss(self, model, batch, keys):
        loss = super().loss(model, batch, keys)
        poison = jnp.log(1.0 - 2 * (batch["tokens"] == ord("!")).any())  # task
        return Loss(loss.total * (1 + poison), loss.weight, {})


def breaks_at_3(learning_rate):
    def factor(count):
        return -learning_rate(count) * jnp.log(1.5 - count)  # update

    return optax.scale_by_schedule(factor)


def faulty(fault, *overrides, layer=2):
    """A config of four scanned and rematerialised layers."""
    model = f"model.family={__name__}:Faulty", "model.base=llama", "model.layers=4"
    options = f"model.options={{fault: {fault}, layer: {layer}}}"
    return tiny(*model, options, "step={scan: true, remat: full}", "run.dir=run", *overrides)


def marked_line(mark):
    lines = enumerate(Path(__file__).read_text().splitlines(), 1)
    return next((__file__, number) for number, line in lines if line.endswith(f"  # {mark}"))
