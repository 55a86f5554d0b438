"""The gated delta rule (arXiv:2412.06464), a chunk of tokens at a time."""

import functools

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from ...sharding.axes import with_gradient_to
from ...sharding.recurrence import over_whole_rows
from .matmul import wide_einsum

CHUNK = 64
# Its exponential is zero in float32.
_FORGET = -128.0
# Matrices up to this size are too small for a matmul to pay.
_SMALL = 16

_exact_matmul = functools.partial(jnp.matmul, precision="highest")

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
    size = min(CHUNK, 1 << (length - 1).bit_length())

    def split(x: Array, *ratio: int) -> Array:
        """As `[chunks, batch, key_heads, *ratio, size, ...]`."""
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        x = x.reshape(batch, -1, size, heads, *ratio, *x.shape[3:])
        return jnp.moveaxis(x, (1, 2), (0, 3 + len(ratio)))

    ratio = v.shape[2] // heads
    q, k, v, g, beta = split(q), split(k), split(v, ratio), split(g, ratio), split(beta, ratio)
    sums = _running_sums(g)
    # No inverse depends on the state, so they stay out of the loop, where an accelerator would idle.
    fixed_k, fixed_sums, fixed_beta = jax.lax.stop_gradient((k, sums, beta))
    inverse = _invert(_overlaps(fixed_k, fixed_k, _decays(fixed_sums)) * fixed_beta[..., None])
    first = state.reshape(batch, heads, ratio, *state.shape[2:])
    last, out = jax.lax.scan(_chunk, first, (q, k, v, g, sums, beta, inverse))
    out = jnp.moveaxis(out, (0, 4), (1, 2)).reshape(batch, -1, heads * ratio, out.shape[-1])
    return out[:, :length], last.reshape(state.shape)


@functools.partial(jax.checkpoint, prevent_cse=False)
def _chunk(state: Array, chunk: tuple) -> tuple[Array, Array]:
    """What a token writes depends on what those before it in the chunk wrote: a triangular system."""
    q, k, v, g, sums, beta, inverse = chunk
    decays = _decays(sums)
    since_start = jnp.exp(sums[0] + sums[1])[..., None]
    following = jnp.concatenate([g[..., 1:], jnp.zeros_like(g[..., :1])], -1)
    until_end = jnp.exp(jax.lax.cumsum(following, g.ndim - 1, reverse=True))[..., None]

    def scaled(x: Array, scale: Array) -> Array:
        return (x[:, :, None] * scale).astype(x.dtype)

    errors = v - wide_einsum("bhrik,bhrkv->bhriv", scaled(k, since_start), state)
    writes = _solve(_overlaps(k, k, decays) * beta[..., None], inverse, errors * beta[..., None])
    out = wide_einsum("bhrik,bhrkv->bhriv", scaled(q, since_start), state)
    out += wide_einsum("bhrij,bhrjv->bhriv", _overlaps(q, k, decays).astype(v.dtype), writes)
    written = wide_einsum("bhrik,bhriv->bhrkv", scaled(k, until_end), writes)
    return since_start[..., -1:, :] * state + written, out.astype(v.dtype)


def _running_sums(log_decay: Array) -> tuple[Array, Array]:
    """As a coarse and a fine part, on grids where float32 sums a chunk exactly.

    In one sum a fast decay would round away the slow ones after it, even those of the next document.
    """
    value = jax.lax.stop_gradient(log_decay)
    coarse = jnp.round(value * 2**10) / 2**10
    fine = jnp.round((value - coarse) * 2**29) / 2**29
    return coarse.cumsum(-1), with_gradient_to(log_decay, fine).cumsum(-1)


def _decays(sums: tuple[Array, Array]) -> Float[Array, "*heads size size"]:
    """What is left at token i of what token j wrote."""
    size = sums[0].shape[-1]
    coarse, fine = (x[..., :, None] - x[..., None, :] for x in sums)
    # The diagonal is a constant, or its two gradients would cancel to noise that drowns a fast decay's.
    earlier, same = jnp.tri(size, k=-1, dtype=bool), jnp.eye(size, dtype=bool)
    return jnp.exp(jnp.where(earlier, coarse + fine, jnp.where(same, 0, _FORGET)))


def _overlaps(x: Array, k: Array, decays: Array) -> Float[Array, "*heads ratio size size"]:
    return wide_einsum("...ik,...jk->...ij", x, k)[..., None, :, :] * decays


def _invert(lower: Float[Array, "*batch size size"]) -> Float[Array, "*batch size size"]:
    """Of `I + tril(lower, -1)`, by halves. A Neumann series' terms grow huge and cancel when keys repeat."""
    size = lower.shape[-1]
    if size <= _SMALL:
        # Forward substitution, with the many matrices side by side in a vector's lanes.
        lanes = jnp.moveaxis(jnp.tril(lower, -1).reshape(-1, size, size), 0, -1)
        identity = jnp.broadcast_to(jnp.eye(size)[..., None], lanes.shape)
        inverse = jax.lax.fori_loop(0, size - 1, lambda j, x: x - lanes[:, j, None] * x[j], identity)
        return jnp.moveaxis(inverse, -1, 0).reshape(lower.shape)
    half = size // 2
    top, bottom = _invert(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    corner = -_exact_matmul(_exact_matmul(bottom, lower[..., half:, :half]), top)
    return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])


@jax.custom_vjp
def _solve(_lower: Array, inverse: Array, right: Array) -> Array:
    """`inverse` is `_invert(lower)`. The gradient goes to `lower` directly, in one matmul."""
    return _exact_matmul(inverse, right)


def _solve_forward(lower: Array, inverse: Array, right: Array) -> tuple[Array, tuple[Array, Array]]:
    solution = _solve.fun(lower, inverse, right)
    return solution, (inverse, solution)


def _solve_backward(kept: tuple[Array, Array], gradient: Array) -> tuple[Array, None, Array]:
    inverse, solution = kept
    gradient = _exact_matmul(inverse.mT, gradient)
    return -jnp.tril(_exact_matmul(gradient, solution.mT), -1), None, gradient


_solve.defvjp(_solve_forward, _solve_backward)
