import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ...sharding.axes import gathered
from .linear import normal


class Dense(nnx.Module):
    """A small projection outside the blocks, in float32 and never quantised."""

    def __init__(self, inputs: int, outputs: int, std: float, *, rngs: nnx.Rngs) -> None:
        self.weight = normal((outputs, inputs), (None, "embed"), std, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs), axes=(None,))

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        return x.astype(jnp.float32) @ gathered(self.weight[...], self.weight.axes).T + self.bias[...]
