"""How layers that walk along a row are split over `context` and `tensor`. Tokens are in their natural order."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from .axes import mesh_axes, on_one_device, shard_count, spec


def over_whole_rows(
    kernel: Callable[..., tuple[Array, Array]],
    keyed: tuple[Float[Array, "batch length key_heads ..."], ...],
    valued: tuple[Float[Array, "batch length value_heads ..."], ...],
    state: Float[Array, "batch value_heads ..."],
    *per_token: Int[Array, "batch length"],
) -> tuple[Float[Array, "batch length value_heads ..."], Float[Array, "batch value_heads ..."]]:
    """Calls `kernel(*keyed, *valued, state, *per_token)` with some rows and heads, and all their tokens.

    `context` trades its part of the length for a part of the heads (Ulysses, arXiv:2309.14509). Heads and
    tokens are filled up with zeros until they divide, and such tokens must leave the state as it is.
    """
    if on_one_device():
        return kernel(*keyed, *valued, state, *per_token)
    (batch, length, key_heads), value_heads = keyed[0].shape[:3], state.shape[1]
    rows, along, across = spec(("batch", "length", "heads"), (batch, 0, 0))  # Every axis divides 0.
    ways = shard_count(along, across)
    # With fewer key heads than shards, each shard needs a copy of the one that its value heads use.
    ratio = value_heads // key_heads
    copies = math.gcd(ratio, ways // math.gcd(ways, key_heads))
    keyed = tuple(jnp.repeat(x, copies, axis=2) for x in keyed)
    multiple = ways * ratio // copies
    keyed, valued, state = _filled(keyed, 2, ways), _filled(valued, 2, multiple), _filled(state, 1, multiple)
    per_head, per_token = _filled(((*keyed, *valued), per_token), 1, shard_count(along))

    def local(per_head: tuple[Array, ...], state: Array, per_token: tuple[Array, ...]) -> tuple[Array, Array]:
        if not along:
            return kernel(*per_head, state, *per_token)
        exchange = functools.partial(jax.lax.all_to_all, axis_name=along, tiled=True)
        out, state = kernel(*exchange(per_head, split_axis=2, concat_axis=1), state, *per_token)
        return exchange(out, split_axis=1, concat_axis=2), state

    tokens, states = PartitionSpec(rows, along, across), PartitionSpec(rows, mesh_axes(across, along) or None)
    out, state = jax.shard_map(
        local, in_specs=(tokens, states, PartitionSpec(rows)), out_specs=(tokens, states), check_vma=False
    )(per_head, state, per_token)
    return out[:, :length, :value_heads], state[:, :value_heads]


def with_halo(
    kernel: Callable[..., Array],
    x: Float[Array, "batch length channels"],
    halo: Float[Array, "batch halo channels"],
    per_channel: Float[Array, "channels _"],
    per_token: Int[Array, "batch length"],
) -> Float[Array, "batch length channels"]:
    """Calls `kernel` with a shard of each argument.

    `halo` precedes the row; the kernel gets what precedes its shard.
    """
    if on_one_device():
        return kernel(x, halo, per_channel, per_token)
    tokens = spec(("batch", "length", "heads"), x.shape)
    rows, along, across = tokens

    def local(x: Array, halo: Array, per_channel: Array, per_token: Array) -> Array:
        if along and (size := halo.shape[1]):
            # A shard may be shorter than the halo, which then comes from several.
            tail = x[:, -size:]
            tails = jnp.concatenate([halo, jax.lax.all_gather(tail, along, axis=1, tiled=True)], 1)
            halo = jax.lax.dynamic_slice_in_dim(tails, jax.lax.axis_index(along) * tail.shape[1], size, 1)
        return kernel(x, halo, per_channel, per_token)

    specs = (tokens, PartitionSpec(rows, None, across), PartitionSpec(across), PartitionSpec(rows, along))
    return jax.shard_map(local, in_specs=specs, out_specs=tokens, check_vma=False)(
        x, halo, per_channel, per_token
    )


def _filled[Tree](tree: Tree, axis: int, multiple: int) -> Tree:
    def fill(x: Array) -> Array:
        return jnp.pad(x, [(0, -size % multiple if i == axis else 0) for i, size in enumerate(x.shape)])

    return jax.tree.map(fill, tree)
