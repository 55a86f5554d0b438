"""The gated delta rule (arXiv:2412.06464), a chunk of tokens at a time."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from ...sharding.recurrence import over_whole_rows
from .matmul import wide_einsum

CHUNK = 64
# Its exponential is zero in float32.
_FORGET = -128.0

type State = Float[Array, "batch value_heads key_dim value_dim"]


def gated_delta_rule(
    q: Float[Array, "batch length key_heads key_dim"],
    k: Float[Array, "batch length key_heads key_dim"],
    v: Float[Array, "batch length value_heads value_dim"],
    log_decay: Float[Array, "batch length value_heads"],
    strength: Float[Array, "batch length value_heads"],
    segment_ids: Int[Array, "batch length"],
    state: State | None = None,
) -> tuple[Float[Array, "batch length value_heads value_dim"], State]:
    """For each token: `S *= exp(log_decay)`, then `S += strength k (v - kᵀS)ᵀ`, and its result is `qᵀS`.

    `state` belongs to the row's first document, and each later one starts from zero. Padding leaves it as it is.
    """
    real = segment_ids[..., None] != 0
    begins = jnp.diff(segment_ids, axis=1, prepend=segment_ids[:, :1])[..., None] != 0
    log_decay = jnp.where(real, jnp.where(begins, _FORGET, jnp.maximum(log_decay, _FORGET)), 0)
    strength = jnp.where(real, strength, 0)
    if state is None:
        state = jnp.zeros((v.shape[0], v.shape[2], k.shape[3], v.shape[3]), jnp.float32)
    elif v.shape[1] == 1:
        return _one_token(q, k, v, log_decay, strength, state)
    keyed = q.astype(v.dtype), k.astype(v.dtype)
    out, state = over_whole_rows(_in_chunks, keyed, (v, log_decay, strength), state)
    return checkpoint_name(out, "attention"), state


def _one_token(q: Array, k: Array, v: Array, g: Array, beta: Array, state: State) -> tuple[Array, State]:
    q, k = (jnp.repeat(x[:, 0, :, :, None], v.shape[2] // x.shape[2], axis=1) for x in (q, k))
    state = state * jnp.exp(g[:, 0, :, None, None])
    state += k * (beta[:, 0, :, None] * (v[:, 0] - (k * state).sum(2)))[:, :, None]
    return (q * state).sum(2)[:, None].astype(v.dtype), state


def _in_chunks(q: Array, k: Array, v: Array, g: Array, beta: Array, state: State) -> tuple[Array, State]:
    batch, length, heads = k.shape[:3]

    def split(x: Array, *group: int) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % CHUNK)] + [(0, 0)] * (x.ndim - 2))
        x = x.reshape(batch, -1, CHUNK, heads, *group, *x.shape[3:])
        return jnp.moveaxis(x, (1, 2), (0, 3 + len(group)))

    ratio = v.shape[2] // heads
    chunks = split(q), split(k), split(v, ratio), split(g, ratio), split(beta, ratio)
    last, out = jax.lax.scan(_chunk, state.reshape(batch, heads, ratio, *state.shape[2:]), chunks)
    out = jnp.moveaxis(out, (0, 4), (1, 2)).reshape(batch, -1, *v.shape[2:])
    return out[:, :length], last.reshape(state.shape)


@jax.checkpoint
def _chunk(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
    q, k, v, g, beta = chunk
    coarse = jax.lax.stop_gradient(jnp.round(g * 256) / 256)
    sums = coarse.cumsum(-1), (g - coarse).cumsum(-1)
    between = sum(x[..., :, None] - x[..., None, :] for x in sums)
    decay = jnp.exp(jnp.where(jnp.tri(CHUNK, dtype=bool), between, _FORGET))
    since, until = jnp.exp(sums[0] + sums[1])[..., None], decay[..., -1, :, None]
    qk, kk = (wide_einsum("bhik,bhjk->bhij", x, k)[:, :, None] * decay for x in (q, k))
    errors = v - since * wide_einsum("bhik,bhrkv->bhriv", k, state)
    writes = jax.lax.linalg.triangular_solve(
        kk * beta[..., None], errors * beta[..., None], left_side=True, lower=True, unit_diagonal=True
    )
    out = since * wide_einsum("bhik,bhrkv->bhriv", q, state)
    out += wide_einsum("bhrij,bhrjv->bhriv", qk.astype(v.dtype), writes)
    state = since[..., -1:, :] * state + wide_einsum("bhik,bhriv->bhrkv", k, until * writes)
    return state, out.astype(v.dtype)
