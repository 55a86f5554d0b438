"""Pipeline parallelism: one program in which every stage runs a chunk of layers at each tick.

Stages are a dimension of the arrays, sharded over the mesh axis, so the other five axes work inside as usual.
In memory the stacked weights are ordered by stage, then by depth in a chunk, then by virtual stage.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from ..configs.pipeline import Pipeline
from .axes import RESIDUAL, Axes, constrain, join_rows, rows_first, split_rows, with_gradient_to
from .data_parallel import copy_per_replica, per_replica, replica_axes

type ApplyLayer = Callable[[Array, PyTree, Array, PyTree], tuple[Array, PyTree]]
type Remat = Callable[[Callable[..., Any]], Callable[..., Any]]


def arrange(stacked: Array, plan: Pipeline) -> Array:
    """`[layers, ...]` in natural order to the pipeline's, with zeros for the filler layers.

    Where a pattern has several layers of a kind, they stay together.
    """
    rest = stacked.shape[1:]
    filler = len(stacked) // plan.layers * (plan.slots - plan.layers)
    filled = jnp.pad(stacked, [(0, filler)] + [(0, 0)] * len(rest))
    by_round = filled.reshape(plan.virtual_stages, plan.stages, plan.depth, -1, *rest)
    return jnp.moveaxis(by_round, 0, 2).reshape(-1, *rest)


def unarrange(stacked: Array, plan: Pipeline) -> Array:
    rest = stacked.shape[1:]
    by_stage = stacked.reshape(plan.stages, plan.depth, plan.virtual_stages, -1, *rest)
    return jnp.moveaxis(by_stage, 2, 0).reshape(-1, *rest)[: by_stage.shape[3] * plan.layers]


def timetable(plan: Pipeline) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As `[ticks, stages]`: the microbatch that a stage works on, the virtual stage, and whether it has work at all."""
    turn = np.arange(plan.ticks)[:, None] - np.arange(plan.stages)
    busy = (turn >= 0) & (turn < plan.microbatches * plan.virtual_stages)
    group, place = np.divmod(turn * busy, plan.stages)
    return group // plan.virtual_stages * plan.stages + place, group % plan.virtual_stages, busy


def run_pipeline(
    plan: Pipeline,
    layer: ApplyLayer,
    remat: Remat,
    weights: PyTree,
    narrow: PyTree,
    axes: Sequence[Axes],
    x: Float[Array, "batch length embed"],
    rows: PyTree,
) -> tuple[Float[Array, "batch length embed"], PyTree]:
    """Applies `layer(x, its weights, its index, rows)` for each layer, and sums what the layers report per row.

    `narrow` is `weights` in the types that the layers use, and `axes` has those of each leaf.
    """
    run = functools.partial(_run_ticks, plan, layer, remat)
    both = weights, jax.lax.stop_gradient(narrow)
    if not (names := replica_axes("data", "fsdp") if plan.gather_once else replica_axes("data")):
        return run((x, rows), *both)

    def copied(tree: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(tree)
        return structure.unflatten(copy_per_replica(*each, names) for each in zip(leaves, axes, strict=True))

    stacked = per_replica(run, names, (x, rows), *map(copied, both))
    y, totals = jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), stacked)
    return constrain(y, *RESIDUAL), totals


def _run_ticks(
    plan: Pipeline, layer: ApplyLayer, remat: Remat, inputs: PyTree, weights: PyTree, narrow: PyTree
) -> tuple[Float[Array, "batch length embed"], PyTree]:
    x, rows = inputs
    microbatch, virtual, busy = timetable(plan)
    stage = np.arange(plan.stages)

    def of_virtual_stage(chunks: Array, virtual: Array) -> Array:
        return chunks[0] if plan.virtual_stages == 1 else chunks.at[virtual].get(mode="promise_in_bounds")

    @remat
    def one_layer(
        x: Array, twins: PyTree, chunks: PyTree, virtual: Array, index: Array, rows: PyTree
    ) -> tuple[Array, PyTree]:
        # Picked under `remat`, or the backward pass would keep a copy of the weights from every tick.
        picked = jax.tree.map(
            lambda twin, w: with_gradient_to(twin, of_virtual_stage(w, virtual)), twins, chunks
        )
        y, report = layer(x, picked, index, rows)
        if plan.slots == plan.layers:
            return y, report
        real = index < plan.layers
        return jnp.where(real, y, x), jax.tree.map(lambda each: jnp.where(real, each, 0), report)

    def tick(previous: Array, now: tuple[Array, Array, PyTree]) -> tuple[Array, tuple[Array, PyTree]]:
        fresh, virtual, rows = now
        entering = (stage == 0) & (virtual == 0)
        x = jnp.where(entering[:, None, None, None], fresh, jnp.roll(previous, 1, axis=0))

        def deeper(x: Array, at: tuple[PyTree, PyTree, Array]) -> tuple[Array, PyTree]:
            index = (virtual * plan.stages + stage) * plan.depth + at[2]
            return jax.vmap(one_layer, spmd_axis_name="stage")(x, at[0], at[1], virtual, index, rows)

        # So a tick's gradient has the size of one round, and the ticks' add up in float32.
        pick = jax.vmap(jax.vmap(of_virtual_stage), (0, None))
        twins = jax.tree.map(lambda w, like: pick(w, virtual).astype(like.dtype), weights, narrow)
        layers = (twins, narrow, jnp.arange(plan.depth))
        y, reports = jax.lax.scan(deeper, constrain(x, "layers", *RESIDUAL), layers)
        y = constrain(y, "layers", *RESIDUAL)
        return y, (y, jax.tree.map(lambda each: each.sum(0), reports))

    def by_tick(array: Array) -> Array:
        return constrain(split_rows(array, plan.microbatches)[microbatch], None, "layers", *rows_first(array))

    shape = (plan.stages, plan.depth, plan.virtual_stages)
    weights, narrow = jax.tree.map(
        lambda w: w.reshape(*shape, *w.shape[1:]).swapaxes(0, 1), (weights, narrow)
    )
    inputs = constrain(split_rows(x, plan.microbatches), None, *RESIDUAL)[microbatch[:, :1]]
    inputs = constrain(
        jnp.broadcast_to(inputs, (plan.ticks, plan.stages, *inputs.shape[2:])), None, "layers", *RESIDUAL
    )
    ticks = (inputs, jnp.asarray(virtual), jax.tree.map(by_tick, rows))
    _, (outputs, reports) = jax.lax.scan(tick, jnp.zeros_like(inputs[0]), ticks)

    (finished,) = np.nonzero(busy[:, -1] & (virtual[:, -1] == plan.virtual_stages - 1))
    # A sum, since indexing the last stage would gather the outputs of all.
    last = (stage == plan.stages - 1)[:, None, None, None]
    y = constrain(jnp.where(last, outputs[finished], 0).sum(1), None, *RESIDUAL)
    owner = (busy[..., None] & (microbatch[..., None] == np.arange(plan.microbatches))).astype(np.float32)
    totals = jax.tree.map(
        lambda each: jnp.einsum("tsm,ts...->m...", owner, each, precision="highest"), reports
    )
    return constrain(join_rows(y), *RESIDUAL), jax.tree.map(join_rows, totals)
