"""The short causal convolution, one filter for each channel, that precedes a linear attention."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...sharding.recurrence import with_halo


def causal_convolution(
    x: Float[Array, "batch length channels"],
    weight: Float[Array, "channels width"],
    segment_ids: Int[Array, "batch length"],
    history: Float[Array, "batch width-1 channels"] | None = None,
) -> tuple[Float[Array, "batch length channels"], Float[Array, "batch width-1 channels"]]:
    """The last tap meets the current token, and no tap reads another document.

    `history` holds the inputs before the row's first token, and the one returned those up to its last real one.
    """
    halo = weight.shape[1] - 1
    if history is None:
        history = jnp.zeros((x.shape[0], halo, x.shape[2]), x.dtype)
    reach = _reach(segment_ids, halo)
    y = with_halo(_convolve, x, history.astype(x.dtype), weight, reach)

    real = (segment_ids != 0).sum(1, keepdims=True)
    places = real + jnp.arange(halo)
    latest = jnp.take_along_axis(jnp.concatenate([history, x], 1), places[..., None], 1)
    last_reach = jnp.take_along_axis(reach, jnp.maximum(real - 1, 0), 1)
    same_document = jnp.arange(halo)[::-1] <= last_reach
    return y, jnp.where(same_document[..., None], latest, 0).astype(history.dtype)


def _reach(segment_ids: Int[Array, "batch length"], halo: int) -> Int[Array, "batch length"]:
    """How many tokens before each are of its document. The history is of the first."""
    begins = jnp.diff(segment_ids, axis=1, prepend=segment_ids[:, :1]) != 0
    places = jnp.arange(segment_ids.shape[1])
    return places - jax.lax.cummax(jnp.where(begins, places, -halo), axis=1)


def _convolve(x: Array, history: Array, weight: Array, reach: Array) -> Array:
    taps = weight.T.astype(jnp.float32)

    @jax.checkpoint  # Or the backward pass keeps a copy of `x` for each tap.
    def row(inputs: tuple[Array, Array, Array]) -> Array:
        x, history, reach = inputs
        extended = jnp.concatenate([history, x]).astype(jnp.float32)
        terms = [
            jnp.where(reach[:, None] >= len(history) - place, extended[place : place + len(x)], 0) * tap
            for place, tap in enumerate(taps)
        ]
        return sum(terms[1:], terms[0]).astype(x.dtype)

    # XLA's CPU back end writes out each tap's products for the weight's gradient. A row's stay in the cache.
    return jax.lax.map(row, (x, history, reach))
