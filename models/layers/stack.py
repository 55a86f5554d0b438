"""A block repeated, with its weights stacked as `[layers, ...]`: scanned, unrolled or pipelined."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int, Key

from ...sharding.axes import RESIDUAL, Axes, constrain, on_one_device
from ...sharding.pipeline_parallel import run_pipeline
from ..context import Auxiliary, ComputeOptions, Context
from .block import Hidden, Layer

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
    "dots": jax.checkpoint_policies.save_only_these_names("matmul", "attention"),
    "attention": jax.checkpoint_policies.save_only_these_names("attention"),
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
        def block(key: Key[Array, ""]) -> Layer:
            made = make_block(nnx.Rngs(key))
            # Once they are stacked, nothing would tell the layers' dimension from a plain Flax layer's own.
            for param in filter(_is_param, jax.tree.leaves(made, is_leaf=_is_param)):
                param.set_metadata(axes=logical_axes(param))
            return made

        self.block = jax.vmap(block)(jax.random.split(rngs.params(), layers))
        self.layers = layers

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        compute = context.compute
        remat = functools.partial(_remat, compute)
        axes = [logical_axes(param) for param in jax.tree.leaves(self.block, is_leaf=_is_param)]
        narrow = _narrow(
            self.block, compute.wire_dtype(x.dtype) if compute.cast_once or compute.pipeline else jnp.float32
        )
        if compute.pipeline:
            return run_pipeline(compute.pipeline, _layer, remat, self.block, narrow, axes, x, context)
        apply = remat(lambda x, layer: _layer(x, layer[0], layer[1], context))
        layers = (narrow, jnp.arange(self.layers))
        x, auxiliary = jax.lax.scan(apply, x, layers) if compute.scan else _unrolled(apply, x, layers)
        return x, jax.tree.map(lambda each: each.sum(0), auxiliary)


def logical_axes(variable: Any) -> Axes:
    shape = variable.get_value().shape
    if not hasattr(variable, "axes"):  # A plain Flax layer: `fsdp` splits a matrix where it is longest.
        return tuple(
            "embed" if shape[1:] and axis == np.argmax(shape) else None for axis in range(len(shape))
        )
    # A block names the axes of one layer; the stack puts one more in front.
    return ("layers",) * (len(shape) - len(variable.axes)) + variable.axes


def _narrow(block: Any, dtype: Any) -> Any:
    def cast(param: Any) -> Any:
        matrix = {"embed", "heads", "mlp"} & set(getattr(param, "axes", ()))
        return jax.tree.map(lambda weight: weight.astype(dtype), param) if matrix else param

    return jax.tree.map(cast, block, is_leaf=_is_param)


def _is_param(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _layer(x: Hidden, block: Any, index: Int[Array, ""], context: Context) -> tuple[Hidden, Auxiliary]:
    x, auxiliary = block(constrain(x, *RESIDUAL), context.at_layer(index))
    return constrain(x, *RESIDUAL), auxiliary


def _remat(compute: ComputeOptions, layer: Callable[..., Any]) -> Callable[..., Any]:
    """Gradient checkpointing."""
    policy = _SAVED[compute.remat]
    if compute.remat == "none" and compute.platform != "cpu":
        policy = _matmuls_and_messages
    elif compute.remat == "none" and on_one_device():
        return layer

    def named(x: Hidden, *rest: Any) -> Any:
        return layer(checkpoint_name(x, "block_input"), *rest)

    return jax.checkpoint(named, policy=policy, prevent_cse=not compute.scan)


def _matmuls_and_messages(op: Any, *args: Any, **params: Any) -> bool:
    """An accelerator redoes a norm or an activation in less time than it takes to read their steps back."""
    return op.name in ("all_to_all", "top_k") or _SAVED["dots"](op, *args, **params)


def _unrolled(apply: Callable[[Hidden, Any], tuple[Hidden, Auxiliary]], x: Hidden, layers: Any) -> Any:
    """`scan` as straight-line code. Unlike `scan(unroll=True)`, it doesn't stack what the backward pass saves."""
    leaves, structure = jax.tree.flatten(layers)
    apply, reported = jax.jit(apply), []  # Traced once for all layers.
    for layer in zip(*map(jnp.unstack, leaves), strict=True):
        x, auxiliary = apply(x, structure.unflatten(layer))
        reported.append(auxiliary)
    return x, jax.tree.map(lambda *each: jnp.stack(each), *reported)
