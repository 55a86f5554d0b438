"""A block repeated, with its weights stacked as `[layers, ...]`: scanned, unrolled or pipelined."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int

from ...sharding.axes import STREAM, constrain, on_one_device
from ...sharding.pipeline import run_pipeline
from ..context import Auxiliary, Compute, Context
from .block import Layer, Stream

# Casts and gathers are always done again, or each device would end up holding every layer's whole weights.
# A broadcast is larger than what it is made from.
_NEVER_SAVED = (
    "convert_element_type",
    "sharding_constraint",
    "gather",
    "slice",
    "squeeze",
    "broadcast_in_dim",
)
_SAVED = {
    "none": lambda op, *_, **__: op.name not in _NEVER_SAVED,
    "dots": jax.checkpoint_policies.save_only_these_names("product"),
    "full": jax.checkpoint_policies.nothing_saveable,
    "offload": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["block_input"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


class Stack(nnx.Module):
    def __init__(self, make_block: Callable[[nnx.Rngs], Layer], layers: int, *, rngs: nnx.Rngs) -> None:
        self.block = jax.vmap(lambda key: make_block(nnx.Rngs(key)))(jax.random.split(rngs.params(), layers))
        self.layers = layers

    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Auxiliary]:
        compute = context.compute
        remat = functools.partial(_remat, compute)
        if compute.pipeline:
            return run_pipeline(compute.pipeline, _layer, remat, self.block, x, context)
        apply = remat(lambda x, layer: _layer(x, layer[0], layer[1], context))
        layers = (self.block, jnp.arange(self.layers))
        x, auxiliary = jax.lax.scan(apply, x, layers) if compute.scan else _unrolled(apply, x, layers)
        return x, jax.tree.map(lambda each: each.sum(0), auxiliary)


def _layer(x: Stream, block: Any, index: Int[Array, ""], context: Context) -> tuple[Stream, Auxiliary]:
    x, auxiliary = block(constrain(x, *STREAM), context.at_layer(index))
    return constrain(x, *STREAM), auxiliary


def _remat(compute: Compute, layer: Callable[..., Any]) -> Callable[..., Any]:
    if compute.remat == "none" and on_one_device():
        return layer

    def named(x: Stream, *rest: Any) -> Any:
        return layer(checkpoint_name(x, "block_input"), *rest)

    return jax.checkpoint(named, policy=_SAVED[compute.remat], prevent_cse=not compute.scan)


def _unrolled(apply: Callable[[Stream, Any], tuple[Stream, Auxiliary]], x: Stream, layers: Any) -> Any:
    """`scan` as straight-line code. Unlike `scan(unroll=True)`, it doesn't stack what the backward pass saves."""
    leaves, structure = jax.tree.flatten(layers)
    apply, reported = jax.jit(apply), []  # Traced once for all layers.
    for layer in zip(*map(jnp.unstack, leaves), strict=True):
        x, auxiliary = apply(x, structure.unflatten(layer))
        reported.append(auxiliary)
    return x, jax.tree.map(lambda *each: jnp.stack(each), *reported)
