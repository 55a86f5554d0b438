"""Rows of a table. Its gradient is float32, because that adds up every use of a row, and 16 bits stop at 256."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...sharding import vocabulary
from ...sharding.axes import Axes, constrain, gathered, spec, with_gradient_to


@jax.named_scope("embedding")
def look_up(
    table: Float[Array, "rows embed"], axes: Axes, ids: Int[Array, "batch length"], dtype: Any
) -> Float[Array, "batch length embed"]:
    """In float32. A table that must be gathered travels in `dtype`."""
    ids = constrain(ids, "batch", "length")

    def rows_of(table: Array) -> Array:
        large = axes[0] == "vocab" and vocabulary.too_large(table)
        rows = _by_chunks(table, ids) if large else _whole(table, axes).at[ids].get(mode="clip")
        return constrain(rows, "batch", "length", None)

    if table.dtype in (dtype, jnp.bfloat16) or not spec(axes, table.shape)[1]:
        return rows_of(table).astype(jnp.float32)
    narrow = rows_of(jax.lax.stop_gradient(table).astype(dtype))
    return with_gradient_to(rows_of(table), narrow.astype(table.dtype))


def _by_chunks(table: Array, ids: Array) -> Array:
    chunks = vocabulary.in_chunks(table, vocabulary.most_gathered() // 2 // table.shape[1])

    def from_shard(rows: Array, vocab_ids: Array) -> Array:
        here = (ids >= vocab_ids[0]) & (ids < vocab_ids[0] + len(vocab_ids))
        return jnp.where(here[..., None], rows.at[ids - vocab_ids[0]].get(mode="clip"), 0)

    def add(total: Array, chunk: tuple[Array, Array]) -> tuple[Array, None]:
        found = jax.vmap(from_shard)(_whole(chunk[0], ("vocab", None, "embed")), chunk[1])
        return constrain(total + found, "vocab", "batch", "length", None), None

    zeros = jnp.zeros((chunks[1].shape[1], *ids.shape, table.shape[1]), table.dtype)
    return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, chunks)[0].sum(0)


def _whole(table: Array, axes: Axes) -> Array:
    """Whole in the backward pass too, or every device would add up a sliver of every token in the batch."""
    return constrain(gathered(table, axes), *axes[:-1], None)
