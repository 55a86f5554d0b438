"""Groups of layers, with the weights of like layers stacked as `[layers, ...]`: scanned, unrolled or pipelined."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int, Key

from ...configs.model.groups import Group, Run, group_layers, main_group
from ...sharding.axes import RESIDUAL, Axes, constrain, on_one_device, unstaged
from ...sharding.pipeline_parallel import run_pipeline
from ..context import SHARED, TALLY, Auxiliary, ComputeOptions, Context
from .block import Hidden, Layer
from .narrow import Scales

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


type MakeBlock = Callable[[nnx.Rngs], Layer]
# Sees the residual stream, a layer's number and whether the stream is leaving that layer, and returns the stream.
type Watcher = Callable[[Hidden, Int[Array, ""], bool], Hidden]
type Apply = Callable[[Hidden, Any], tuple[Hidden, Auxiliary]]

_only_place = ContextVar[Array | None]("only_place", default=None)
_watcher = ContextVar[Watcher | None]("watcher", default=None)


@contextlib.contextmanager
def building_only(place: Int[Array, ""]) -> Iterator[None]:
    """A stack that is built meanwhile has just that layer of each run, with the weights that it always gets."""
    token = _only_place.set(place)
    try:
        yield
    finally:
        _only_place.reset(token)


@contextlib.contextmanager
def watching_layers(watcher: Watcher | None) -> Iterator[None]:
    """For stacks that are traced meanwhile. None changes nothing."""
    token = _watcher.set(watcher or _watcher.get())
    try:
        yield
    finally:
        _watcher.reset(token)


class Stack(nnx.Module):
    def __init__(
        self, make_block: MakeBlock | Mapping[str, MakeBlock], layers: int | Sequence[str], *, rngs: nnx.Rngs
    ) -> None:
        """Either one block and how often it repeats, or a block for each kind and the kind of each layer."""
        kinds = ("block",) * layers if isinstance(layers, int) else tuple(layers)
        self.groups, self.layers = nnx.static(group_layers(kinds)), len(kinds)
        keys = jax.random.split(rngs.params(), len(kinds))
        for group in self.groups:
            axis = "layers" if group is main_group(self.groups) else "unstaged_layers"
            for run in group.runs:
                make = make_block[run.kind] if isinstance(make_block, Mapping) else make_block
                own, place = keys[np.array(run.layers)], _only_place.get()
                own = own if place is None else jax.lax.dynamic_index_in_dim(own, place)
                setattr(self, run.name, jax.vmap(functools.partial(_labelled, make, axis, run))(own))

    @property
    def blocks(self) -> list[tuple[Run, Any]]:
        return [(run, getattr(self, run.name)) for group in self.groups for run in group.runs]

    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        totals: Auxiliary = {}
        for group in self.groups:
            staged = bool(context.compute.pipeline) and group is main_group(self.groups)
            with unstaged(bool(context.compute.pipeline) and not staged):
                x, auxiliary = self._group(group, staged, x, context)
            totals = _added(totals, auxiliary)
            shared = {name.removeprefix(SHARED): totals[name] for name in totals if name.startswith(SHARED)}
            context = dataclasses.replace(context, shared=context.shared | shared)
        return x, {name: total for name, total in totals.items() if not name.startswith(SHARED)}

    def _group(self, group: Group, staged: bool, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        compute = context.compute
        remat, loop = functools.partial(_remat, compute), _scanned if compute.scan else _unrolled
        blocks, axes = zip(*(_by_repeat(getattr(self, run.name), run) for run in group.runs), strict=True)
        narrow = _narrow(
            blocks, compute.wire_dtype(x.dtype) if compute.cast_once or compute.pipeline else jnp.float32
        )

        def pattern(x: Hidden, blocks: Any, repeat: Array, context: Context) -> tuple[Hidden, Auxiliary]:
            totals: Auxiliary = {}
            for run, block in zip(group.runs, blocks, strict=True):
                layer = functools.partial(self._layer, run, context)
                # A pipeline recomputes a whole repeat, as it also has to pick that repeat's weights again.
                layer = _watched(run, layer if staged else remat(layer))
                if run.length == 1:
                    x, auxiliary = layer(x, (block, repeat))
                else:
                    x, auxiliary = loop(layer, x, (block, repeat * run.length + jnp.arange(run.length)))
                totals = _added(totals, auxiliary)
            return x, totals

        if staged and compute.pipeline:
            return run_pipeline(compute.pipeline, pattern, remat, blocks, narrow, [*chain(*axes)], x, context)
        return loop(
            lambda x, each: pattern(x, each[0], each[1], context), x, (narrow, jnp.arange(group.repeats))
        )

    def _layer(self, run: Run, context: Context, x: Hidden, layer: Any) -> tuple[Hidden, Auxiliary]:
        block, place = layer
        index = jnp.array(run.layers).at[place].get(mode="clip")
        x, auxiliary = block(constrain(x, *RESIDUAL), context.at_layer(index, run.name, place))

        def apart(tally: Array) -> Array:
            return jnp.einsum("l,b...->bl...", jax.nn.one_hot(index, self.layers), tally, precision="highest")

        auxiliary = {
            name: apart(each) if name.startswith(TALLY) else each for name, each in auxiliary.items()
        }
        return constrain(x, *RESIDUAL), auxiliary


def logical_axes(variable: Any) -> Axes:
    shape = variable.get_value().shape
    if not hasattr(variable, "axes"):  # A plain Flax layer: `fsdp` splits a matrix where it is longest.
        return tuple(
            "embed" if shape[1:] and axis == np.argmax(shape) else None for axis in range(len(shape))
        )
    # A block names the axes of one layer; the stack puts one more in front.
    return (getattr(variable, "stacked_along", "layers"),) * (len(shape) - len(variable.axes)) + variable.axes


def _labelled(make_block: MakeBlock, axis: str, run: Run, key: Key[Array, ""]) -> Layer:
    block = make_block(nnx.Rngs(key))
    # Once they are stacked, nothing would tell the layers' dimension from a plain Flax layer's own.
    for param in filter(_is_param, jax.tree.leaves(block, is_leaf=_is_param)):
        param.set_metadata(axes=logical_axes(param), stacked_along=axis, of_layers=run.layers)
    return block


def _watched(run: Run, apply: Apply) -> Apply:
    if (watcher := _watcher.get()) is None:
        return apply

    def watched(x: Hidden, layer: Any) -> tuple[Hidden, Auxiliary]:
        index = jnp.array(run.layers).at[layer[1]].get(mode="clip")
        x, auxiliary = apply(watcher(x, index, False), layer)
        return watcher(x, index, True), auxiliary

    return watched


def _by_repeat(block: Any, run: Run) -> tuple[Any, list[Axes]]:
    """With the axes of each array."""
    axes = [logical_axes(param) for param in jax.tree.leaves(block, is_leaf=_is_param)]
    if run.length == 1:
        return block, axes
    split = jax.tree.map(lambda weight: weight.reshape(-1, run.length, *weight.shape[1:]), block)
    return split, [(first, None, *rest) for first, *rest in axes]


def _added(totals: Auxiliary, more: Auxiliary) -> Auxiliary:
    return totals | {name: totals[name] + each if name in totals else each for name, each in more.items()}


def _narrow(block: Any, dtype: Any) -> Any:
    def cast(param: Any) -> Any:
        matrix = {"embed", "heads", "mlp"} & set(getattr(param, "axes", ()))
        wide = matrix and param.dtype == jnp.float32 and not isinstance(param, Scales)
        return jax.tree.map(lambda weight: weight.astype(dtype), param) if wide else param

    return jax.tree.map(cast, block, is_leaf=_is_param)


def _is_param(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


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


def _scanned(apply: Apply, x: Hidden, layers: Any) -> tuple[Hidden, Auxiliary]:
    x, reported = jax.lax.scan(apply, x, layers)
    return x, jax.tree.map(lambda each: each.sum(0), reported)


def _unrolled(apply: Apply, x: Hidden, layers: Any) -> tuple[Hidden, Auxiliary]:
    """`scan` as straight-line code. Unlike `scan(unroll=True)`, it doesn't stack what the backward pass saves."""
    leaves, structure = jax.tree.flatten(layers)
    apply, totals = jax.jit(apply), {}  # Traced once for all layers.
    for layer in zip(*map(jnp.unstack, leaves), strict=True):
        x, auxiliary = apply(x, structure.unflatten(layer))
        totals = _added(totals, auxiliary)
    return x, totals
