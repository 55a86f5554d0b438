"""Matrices: projections and lookup tables."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from ...sharding.axes import STREAM, Axes, constrain, gathered
from ..context import Context
from ..kernels.lookup import look_up
from ..kernels.matmul import project


def normal(shape: tuple[int, ...], axes: Axes, std: float, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape), axes=axes)


class Linear(nnx.Module):
    def __init__(self, shape: tuple[int, int], axes: Axes, std: float, *, bias: bool, rngs: nnx.Rngs) -> None:
        """`shape` and `axes` go from inputs to outputs."""
        # Stored outputs first, the order in which autodiff yields its gradient: the other costs a transpose.
        self.weight = normal(shape[::-1], axes[::-1], std, rngs)
        self.bias = nnx.Param(jnp.zeros(shape[1]), axes=(None,)) if bias else None

    def __call__(
        self, x: Float[Array, "batch length inputs"], context: Context
    ) -> Float[Array, "batch length outputs"]:
        axes = self.weight.axes
        y = project(x, gathered(self.weight[...].astype(x.dtype), axes), context.compute.quantise)
        y = constrain(y, *STREAM) if axes[0] == "embed" else constrain(y, "batch", "length", axes[0])
        y = checkpoint_name(y, "product")
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Table(nnx.Module):
    def __init__(self, rows: int, width: int, axis: str, std: float, *, rngs: nnx.Rngs) -> None:
        self.weight = normal((rows, width), (axis, "embed"), std, rngs)

    def __call__(self, ids: Int[Array, "batch length"]) -> Float[Array, "batch length embed"]:
        return look_up(self.weight[...], self.weight.axes, ids)
