"""Expert parallelism. Shards along `expert` send each token to the shards of its experts, by all-to-all.

The buffers have room for a little over an even share. What overflows them goes in further rounds, so no token
is dropped, and memory depends neither on the load nor on the number of shards.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, PyTree

from ..configs.step import EXPERT_BUFFER_SLACK
from ..runtime.annotations import stating_trips
from .axes import RESIDUAL, Axes, constrain, mesh_axes, on_one_device, spec
from .routing import Routing, queue_up

type TokenStates = Float[Array, "tokens embed"]
type RunExperts = Callable[
    [TokenStates, Int[Array, "tokens k"], Float[Array, "tokens k"], Sequence[Array], int], TokenStates
]


def over_experts(
    run: RunExperts,
    x: Float[Array, "batch length embed"],
    choices: Int[Array, "batch length k"],
    gates: Float[Array, "batch length k"],
    weights: Sequence[Array],
    axes: Sequence[Axes],
    capacity: int,
) -> Float[Array, "batch length embed"]:
    """Calls `run(tokens, choices, gates, weights, most)`, with choices counted from the shard's first expert.

    No expert takes more than `capacity` tokens of a row, and a shard's experts no more than `most` in all.
    """
    rows = spec(("batch", "length"), x.shape[:2])
    specs = [
        spec(tuple(None if axis == "embed" else axis for axis in each), weight.shape)
        for weight, each in zip(weights, axes, strict=True)
    ]
    split = mesh_axes(specs[0][0])
    # A batch too small to split, as in sampling, is whole on every shard, and none of it needs sending.
    exchanged = tuple(name for name in split if name in mesh_axes(*rows))
    partial = tuple(name for name in mesh_axes(*specs[0]) if name not in exchanged)

    def local(inputs: tuple[Array, ...], weights: Sequence[Array]) -> Array:
        (batch, length, k), experts = inputs[1].shape, len(weights[0])
        most = batch * min(length * min(k, experts), capacity * experts)
        tokens, choices, gates = (each.reshape(batch * length, -1) for each in inputs)
        if exchanged:
            y = _exchange(run, exchanged, tokens, choices, gates, weights, most)
        else:
            first = experts * jax.lax.axis_index(split) if split else 0
            y = run(tokens, jnp.where(choices < first, experts, choices - first), gates, weights, most)
        return y.reshape(1, *inputs[0].shape)

    if on_one_device():
        return local((x, choices, gates), weights)[0]
    parts = jax.shard_map(
        local, in_specs=(rows, specs), out_specs=PartitionSpec(partial or None, *rows), check_vma=False
    )
    return constrain(parts((x, choices, gates), list(weights)).sum(0), *RESIDUAL)


def _exchange(
    run: RunExperts,
    axis: tuple[str, ...],
    tokens: TokenStates,
    choices: Array,
    gates: Array,
    weights: Sequence[Array],
    most: int,
) -> TokenStates:
    shards, experts = jax.lax.axis_size(axis), len(weights[0])
    room = min(math.ceil(EXPERT_BUFFER_SLACK * choices.size / shards), most)
    swap = functools.partial(jax.lax.all_to_all, axis_name=axis, split_axis=0, concat_axis=0, tiled=True)

    def one_round(number: Array | int, floats: PyTree, queues: tuple[Array, Array]) -> TokenStates:
        (tokens, gates, weights), (choices, turn) = floats, queues
        shard, place = choices // experts, turn - number * room
        now = (shard < shards) & (place >= 0) & (place < room)
        routing = Routing.to(jnp.where(now, shard * room + place, shards * room), shards * room)
        # Counted down, so that the zero of an empty row is no expert.
        chosen = experts - swap(routing.dispatch_each(experts - choices % experts))
        sent = swap(routing.dispatch(tokens)), chosen, swap(routing.dispatch_each(gates))
        return routing.combine(swap(run(*sent, weights, shards * room)))

    turn, sizes = queue_up(choices // experts, shards)
    floats, queues = (tokens, gates, weights), (choices, turn)
    if room == most:
        return one_round(0, floats, queues)
    later, floats = _later_rounds(one_round, jax.lax.pmax(-(-sizes.max() // room), axis), floats, queues)
    return one_round(0, floats, queues) + later


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _later_rounds(
    one_round: Callable[..., TokenStates], rounds: Array, floats: PyTree, queues: PyTree
) -> tuple[TokenStates, PyTree]:
    """How many there are is known only as the step runs, so the backward pass computes each again.

    It hands `floats` on to the first round, whose gradients then start the sum: zeros would be one more copy.
    """
    zeros = jnp.zeros_like(floats[0])
    return _add_from_one(rounds, lambda number: one_round(number, floats, queues), zeros), floats


def _later_gradients(one_round: Callable[..., TokenStates], kept: PyTree, cotangents: PyTree) -> PyTree:
    (rounds, floats, queues), (d_out, of_first_round) = kept, cotangents

    def gradients(number: Array) -> PyTree:
        return jax.vjp(lambda floats: one_round(number, floats, queues), floats)[1](d_out)[0]

    return None, _add_from_one(rounds, gradients, of_first_round), None


_later_rounds.defvjp(lambda one_round, *args: (_later_rounds.fun(one_round, *args), args), _later_gradients)


def _add_from_one[T](stop: Array, term: Callable[[Array], T], start: T) -> T:
    def add(number: Array, total: T) -> T:
        return jax.tree.map(jnp.add, total, term(number))

    with stating_trips(0):  # At an even load.
        return jax.lax.fori_loop(1, stop, add, start)
