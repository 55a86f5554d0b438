"""The head and its cross-entropy in one, a chunk of tokens at a time, so that the logits never exist at once.

The loss is a weighted sum, so a chunk's gradients are known as soon as its logits are. Taking them there
saves computing the logits a second time in the backward pass.
"""

import functools

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from ...sharding.axes import mesh_axes, spec

CHUNK_LOGITS = 2**23


def cross_entropy_sum(
    hidden: Float[Array, "batch length embed"],
    head: Float[Array, "padded_vocab embed"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    vocab_size: int,
) -> Float[Array, ""]:
    """Rows of `head` from `vocab_size` on are padding and get no probability."""
    rows, words = spec(("batch", "length"), targets.shape), spec(("vocab", None), head.shape)
    row_axes, vocab_axes = mesh_axes(*rows), mesh_axes(*words)

    def local(hidden: Array, head: Array, targets: Array, weights: Array) -> Array:
        everywhere = row_axes + vocab_axes
        hidden = jax.lax.pcast(hidden, vocab_axes, to="varying")
        head = jax.lax.pcast(head, row_axes, to="varying")
        flat = (x.reshape(targets.size, *x.shape[2:]) for x in (hidden, targets, weights))
        return jax.lax.psum(_shard_loss(head, *flat, vocab_size, vocab_axes), everywhere)

    if row_axes or vocab_axes:
        local = jax.shard_map(local, in_specs=(rows, words, rows, rows), out_specs=PartitionSpec())
    return local(hidden, head.astype(hidden.dtype), targets, weights)


def _loss_and_gradients(
    head: Float[Array, "words embed"],
    hidden: Float[Array, "tokens embed"],
    targets: Int[Array, " tokens"],
    weights: Float[Array, " tokens"],
    vocab_size: int,
    vocab_axes: tuple[str, ...],
) -> tuple[Array, tuple[Array, Array]]:
    """The loss of the targets that fall in this shard of the vocabulary, and the gradients of the whole."""
    words = jnp.arange(len(head)) + (jax.lax.axis_index(vocab_axes) * len(head) if vocab_axes else 0)

    def chunk(d_head: Array, tokens: tuple[Array, Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        x, target, weight = tokens
        logits = jnp.einsum("te,ve->tv", x, head, preferred_element_type=jnp.float32)
        logits = jnp.where(words < vocab_size, logits, -jnp.inf)
        peak = jax.lax.pmax(logits.max(-1), vocab_axes)
        unnormalised = jnp.exp(logits - peak[:, None])
        total = jax.lax.psum(unnormalised.sum(-1), vocab_axes)

        index = target - words[0]
        here = (index >= 0) & (index < len(head))
        picked = jnp.take_along_axis(logits, index[:, None], -1, mode="clip")[:, 0]
        loss = jnp.where(here, weight * (jnp.log(total) + peak - picked), 0).sum()

        d_logits = unnormalised * (weight / total)[:, None] - (words == target[:, None]) * weight[:, None]
        d_logits = d_logits.astype(x.dtype)
        d_head += jnp.einsum("tv,te->ve", d_logits, x, preferred_element_type=jnp.float32)
        return d_head, (loss, d_logits @ head)

    count = -(-len(hidden) * len(head) // CHUNK_LOGITS)
    size = -(-len(hidden) // count)

    def split(x: Array) -> Array:
        padding = [(0, count * size - len(x))] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(count, size, *x.shape[1:])

    chunks = (split(hidden), split(targets), split(weights))
    d_head, (losses, d_hidden) = jax.lax.scan(chunk, jnp.zeros_like(head, jnp.float32), chunks)
    return losses.sum(), (d_head, d_hidden.reshape(count * size, -1)[: len(hidden)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _shard_loss(
    head: Array, hidden: Array, targets: Array, weights: Array, vocab_size: int, vocab_axes: tuple[str, ...]
) -> Array:
    return _loss_and_gradients(head, hidden, targets, weights, vocab_size, vocab_axes)[0]


def _scale_gradients(
    _size: int, _axes: tuple[str, ...], gradients: tuple[Array, Array], scale: Array
) -> tuple:
    dtype = gradients[1].dtype
    return *((gradient * scale).astype(dtype) for gradient in gradients), None, None


_shard_loss.defvjp(_loss_and_gradients, _scale_gradients)
