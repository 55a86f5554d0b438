"""Matrices: projections and embeddings."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from ...configs.model import LoraConfig
from ...sharding.axes import Axes, constrain, gathered, into_residual
from ..context import Context
from ..kernels.lookup import look_up
from ..kernels.matmul import project, suits_weight_first, weight_first
from .narrow import Quantised


def normal(shape: tuple[int, ...], axes: Axes, std: float, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape), axes=axes)


def for_matmul(param: nnx.Param | Quantised, x: Array, context: Context) -> Array:
    dtype = context.compute.wire_dtype(x.dtype)
    if isinstance(param, Quantised):
        return param.gathered().astype(dtype)
    if param.dtype == jnp.bfloat16:
        return gathered(param[...], param.axes).astype(dtype)
    return gathered(param[...].astype(dtype), param.axes)


class Adapter(nnx.Module):
    """A low-rank change to a matrix, or to a stack of them. It starts at zero."""

    def __init__(
        self,
        weight: nnx.Param,
        config: LoraConfig,
        dropout: Callable[[Array, Context], Array] | None = None,
        *,
        inputs_first: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        """`down` and `up` are PEFT's A and B, whichever way the weight lies."""
        order, rank = -1 if inputs_first else 1, config.rank
        stacked, (outputs, inputs) = weight.shape[:-2], weight.shape[-2:][::order]
        experts, (out_axis, in_axis) = weight.axes[:-2], weight.axes[-2:][::order]
        self.down = normal((*stacked, rank, inputs), (*experts, None, in_axis), (3 * inputs) ** -0.5, rngs)
        self.up = nnx.Param(jnp.zeros((*stacked, outputs, rank)), axes=(*experts, out_axis, None))
        self.scale, self.dropout = config.alpha / rank, dropout
        for half in (self.down, self.up) if hasattr(weight, "of_layers") else ():
            half.set_metadata(stacked_along=weight.stacked_along, of_layers=weight.of_layers)

    def __call__(
        self, x: Float[Array, "batch length inputs"], context: Context
    ) -> Float[Array, "batch length outputs"]:
        down, up = (for_matmul(each, x, context) for each in (self.down, self.up))
        x = self.dropout(x, context) if self.dropout else x
        return project(self.scale * constrain(project(x, down, None), "batch", "length", None), up, None)


class Linear(nnx.Module):
    def __init__(self, shape: tuple[int, int], axes: Axes, std: float, *, bias: bool, rngs: nnx.Rngs) -> None:
        """`shape` and `axes` go from inputs to outputs."""
        # Stored outputs first, the order in which autodiff yields its gradient: the other costs a transpose.
        self.weight = normal(shape[::-1], axes[::-1], std, rngs)
        self.bias = nnx.Param(jnp.zeros(shape[1]), axes=(None,)) if bias else None
        self.adapter: Adapter | None = nnx.data(None)

    def __call__(
        self, x: Float[Array, "batch length inputs"], context: Context
    ) -> Float[Array, "batch length outputs"]:
        axes = self.weight.axes
        weight, compute = for_matmul(self.weight, x, context), context.compute
        if context.kv_cache is not None and not compute.quantise and suits_weight_first(x, compute.platform):
            y = weight_first(x, weight).astype(x.dtype)
        else:
            y = project(x, weight, compute.quantise)
        if self.adapter:
            y += self.adapter(x, context)
        y = into_residual(y) if axes[0] == "embed" else constrain(y, "batch", "length", axes[0])
        y = checkpoint_name(y, "matmul")
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)

    def matrix(self, x: Array, context: Context) -> Float[Array, "outputs inputs"]:
        """What it multiplies by, with any adapter, in the type of `x`."""
        weight = for_matmul(self.weight, x, context)
        if adapter := self.adapter:
            weight += adapter.scale * adapter.up[...] @ adapter.down[...]
        return weight.astype(x.dtype)


class Embedding(nnx.Module):
    def __init__(self, rows: int, width: int, axis: str, std: float, *, rngs: nnx.Rngs) -> None:
        self.weight = normal((rows, width), (axis, "embed"), std, rngs)

    def __call__(
        self, ids: Int[Array, "batch length"], context: Context
    ) -> Float[Array, "batch length embed"]:
        return look_up(self.weight[...], self.weight.axes, ids, context.compute.dtype)


class Dense(nnx.Module):
    """A small projection outside the blocks, in float32 and never quantised."""

    def __init__(self, inputs: int, outputs: int, std: float, *, rngs: nnx.Rngs) -> None:
        self.weight = normal((outputs, inputs), (None, "embed"), std, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs), axes=(None,))

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        return x.astype(jnp.float32) @ gathered(self.weight[...], self.weight.axes).T + self.bias[...]
