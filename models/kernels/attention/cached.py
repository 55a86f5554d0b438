"""Attention to a KV cache, a block of slots at a time, so that it costs what the texts so far need."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .plain import MASKED, Attended, MaskSpec, Queries, Sinks, soft_cap

type Slots = Float[Array, "batch kv_heads slots width"]

# A cache has a whole number of blocks.
SLOTS_IN_A_BLOCK = {"cpu": 64, "gpu": 256, "tpu": 256}


def cached_attention(
    q: Queries,
    read: Callable[[Int[Array, ""] | int, int], tuple[Slots, Slots]],
    positions: Int[Array, "batch queries"],
    mask_spec: MaskSpec,
    sinks: Sinks | None,
    platform: str,
) -> Attended:
    """`read(first, count)` gives the keys and values in those slots. A token's slot is its position."""
    size = SLOTS_IN_A_BLOCK.get(platform, 256)
    batch, kv_heads, _, value_dim = jax.eval_shape(lambda: read(0, size))[1].shape
    group = q.shape[2] // kv_heads
    # All queries that share a head of keys are the rows of one matmul.
    rows = (
        q.reshape(batch, -1, kv_heads, group, q.shape[3])
        .swapaxes(1, 2)
        .reshape(batch, kv_heads, -1, q.shape[3])
    )
    row_positions = jnp.repeat(positions, group, axis=1)[:, None, :, None]

    def visit(block: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        out, peak, total = carry
        k, v = read(block * size, size)
        scores = soft_cap(
            jnp.einsum("bhqd,bhkd->bhqk", rows, k, preferred_element_type=jnp.float32), mask_spec.cap
        )
        visible = mask_spec.in_reach(row_positions, block * size + jnp.arange(size))
        scores = jnp.where(visible, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        mixed = jnp.einsum("bhqk,bhkd->bhqd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32)
        return out * fade + mixed, new_peak, total * fade + weights.sum(-1, keepdims=True)

    zeros = jnp.zeros((*rows.shape[:3], 1))
    if sinks is None:
        peak, total = zeros + MASKED, zeros
    else:
        peak, total = zeros + jnp.tile(sinks.reshape(kv_heads, group), q.shape[1])[..., None], zeros + 1
    first = jnp.maximum(positions.min() - mask_spec.window + 1, 0) // size if mask_spec.window else 0
    start = jnp.zeros((*rows.shape[:3], value_dim)), peak, total
    out, _, total = jax.lax.fori_loop(first, positions.max() // size + 1, visit, start)
    by_head = (out / total).astype(q.dtype).reshape(batch, kv_heads, -1, group, value_dim)
    return by_head.swapaxes(1, 2).reshape(*q.shape[:3], value_dim)
