"""A block repeated, with its weights stacked as `[layers, ...]`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from ...sharding.axes import constrain
from ..context import Auxiliary, Context
from .block import Layer, Stream

_SAVED = {
    "dots": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "full": jax.checkpoint_policies.nothing_saveable,
}


class Stack(nnx.Module):
    def __init__(self, make_block: Callable[[nnx.Rngs], Layer], layers: int, *, rngs: nnx.Rngs) -> None:
        self.block = jax.vmap(lambda key: make_block(nnx.Rngs(key)))(jax.random.split(rngs.params(), layers))
        self.layers = layers

    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Auxiliary]:
        compute = context.compute

        def apply(x: Stream, layer: tuple[Any, Int[Array, ""]]) -> tuple[Stream, Auxiliary]:
            block, index = layer
            x, auxiliary = block(constrain(x, "batch", "stream", None), context.at_layer(index))
            return constrain(x, "batch", "stream", None), auxiliary

        if compute.remat != "none":
            apply = jax.checkpoint(apply, policy=_SAVED[compute.remat], prevent_cse=not compute.scan)
        layers = (self.block, jnp.arange(self.layers))
        x, auxiliary = jax.lax.scan(apply, x, layers) if compute.scan else _unrolled(apply, x, layers)
        return x, jax.tree.map(lambda each: each.sum(0), auxiliary)


def _unrolled(apply: Callable[[Stream, Any], tuple[Stream, Auxiliary]], x: Stream, layers: Any) -> Any:
    """`scan` as straight-line code. Unlike `scan(unroll=True)` it doesn't stack what the backward pass saves."""
    leaves, structure = jax.tree.flatten(layers)
    apply, reported = jax.jit(apply), []  # Traced once for all layers.
    for layer in zip(*map(jnp.unstack, leaves), strict=True):
        x, auxiliary = apply(x, structure.unflatten(layer))
        reported.append(auxiliary)
    return x, jax.tree.map(lambda *each: jnp.stack(each), *reported)
