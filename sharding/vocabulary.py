"""Tables that are too large to gather whole are used a chunk of the vocabulary at a time."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..configs.step import most_gathered_weights
from ..planner.chips import find_chip
from .axes import constrain, shard_count, spec

_TILE = 1024


def most_gathered() -> int:
    device = jax.sharding.get_abstract_mesh().abstract_device
    chip = device and find_chip(device.device_kind)
    return most_gathered_weights(chip.memory_gib / chip.devices if chip and chip.memory_gib else None)


def too_large(table: Float[Array, "vocab embed"]) -> bool:
    vocab, width = spec(("vocab", "embed"), table.shape)
    return bool(width) and table.size // shard_count(vocab) > most_gathered()


def in_chunks(
    table: Float[Array, "vocab embed"], most_rows: int
) -> tuple[Float[Array, "chunks shards rows embed"], Int[Array, "chunks shards rows"]]:
    """The rows and their ids. Each chunk takes rows from every shard of the vocabulary, so none moves.

    Chunks are filled up with rows of zeros, whose id is `len(table)`.
    """
    shards = shard_count(spec(("vocab",), table.shape[:1])[0])
    each = len(table) // shards
    count = math.ceil(each / max(most_rows, 1))
    # TPUs can reduce-scatter a chunk's gradient only if its sides are whole tiles.
    tile = _TILE if most_rows >= _TILE else 1
    rows = math.ceil(each / count / tile) * tile

    def split(x: Array, filler: int) -> Array:
        rest = x.shape[1:]
        padding = [(0, 0), (0, count * rows - each)] + [(0, 0)] * len(rest)
        filled = jnp.pad(x.reshape(shards, each, *rest), padding, constant_values=filler)
        return filled.reshape(shards, count, rows, *rest).swapaxes(0, 1)

    return constrain(split(table, 0), None, "vocab", None, "embed"), split(jnp.arange(len(table)), len(table))
