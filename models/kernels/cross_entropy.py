"""The head and its cross-entropy in one, so that the logits never exist at once.

By chunks of tokens is the faster way. The loss is a weighted sum, so a chunk's gradients are known as soon as
its logits are, and nothing is computed twice; but a device holds the whole gradient of its part of the head.
By chunks of the vocabulary computes the logits twice, and holds only a chunk of the head at a time.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from ...configs.step import CHUNK_LOGITS, chunk_logits
from ...sharding.axes import constrain, gathered, mesh_axes, shard_count, spec
from ...sharding.vocabulary import in_chunks, too_large
from .attention.plain import soft_cap
from .matmul import wide_einsum

_NEVER = -1e30  # Finite, because a whole chunk may be padding.


class _Settings(NamedTuple):
    vocab_size: int
    vocab_axes: tuple[str, ...]
    most_logits: int
    cap: float | None
    z_weight: float


def cross_entropy_and_z_loss(
    hidden: Float[Array, "batch length embed"],
    head: Float[Array, "padded_vocab embed"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    vocab_size: int,
    platform: str,
    cap: float | None = None,
    head_dtype: Any = None,
    z_weight: float = 0.0,
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Weighted sums, the second of `z_weight x logsumexp(logits)²`. One pass makes the gradient of both together.

    Rows of `head` from `vocab_size` on are padding and get no probability. The head and its gradient travel in
    `head_dtype`, by default that of `hidden`.
    """
    if too_large(head):
        log_z, picked = _by_vocabulary(hidden, head, targets, vocab_size, platform, cap, head_dtype)
        return (weights * (log_z - picked)).sum(), z_weight * (weights * log_z**2).sum()
    head = head.astype(head_dtype or hidden.dtype)
    return _by_tokens(hidden, head, targets, weights, vocab_size, platform, cap, z_weight)


def token_losses(
    hidden: Float[Array, "batch length embed"],
    head: Float[Array, "padded_vocab embed"],
    targets: Int[Array, "batch length"],
    vocab_size: int,
    platform: str,
    cap: float | None = None,
    head_dtype: Any = None,
) -> Float[Array, "batch length"]:
    log_z, picked = _by_vocabulary(hidden, head, targets, vocab_size, platform, cap, head_dtype)
    return log_z - picked


@jax.named_scope("loss")
def _by_vocabulary(
    hidden: Array,
    head: Array,
    targets: Array,
    vocab_size: int,
    platform: str,
    cap: float | None,
    head_dtype: Any,
) -> tuple[Float[Array, "batch length"], Float[Array, "batch length"]]:
    """The logarithm of the softmax's denominator, and the target's logit."""
    tokens = targets.size // shard_count(*spec(("batch", "length"), targets.shape))
    chunks = in_chunks(head, CHUNK_LOGITS[platform] // tokens)
    shards = chunks[1].shape[1]
    # A float32 copy for each shard, so that the gradient adds up exactly, and across shards only once.
    copies = jnp.broadcast_to(hidden.astype(jnp.float32), (shards, *hidden.shape))
    copies = constrain(copies, "vocab", "batch", "length", None)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(part: tuple[Array, Array]) -> tuple[Array, Array]:
        rows, ids = (
            gathered(part[0].astype(head_dtype or hidden.dtype), ("vocab", None, "embed")),
            part[1][:, None, None],
        )
        logits = wide_einsum("sble,sve->sblv", copies.astype(hidden.dtype), rows)
        logits = constrain(soft_cap(logits, cap), "vocab", "batch", "length", None)
        logits = jnp.where(ids < vocab_size, logits, _NEVER)
        return jax.nn.logsumexp(logits, -1), jnp.where(ids == targets[..., None], logits, 0).sum(-1)

    totals, picked = jax.lax.map(chunk, chunks)
    return jax.nn.logsumexp(totals, (0, 1)), picked.sum((0, 1))


@jax.named_scope("loss")
def _by_tokens(
    hidden: Array,
    head: Array,
    targets: Array,
    weights: Array,
    vocab_size: int,
    platform: str,
    cap: float | None,
    z_weight: float,
) -> tuple[Array, Array]:
    rows, vocab = spec(("batch", "length"), targets.shape), spec(("vocab", None), head.shape)
    row_axes, vocab_axes = mesh_axes(*rows), mesh_axes(*vocab)

    def local(hidden: Array, head: Array, targets: Array, weights: Array) -> Array:
        flat = (x.reshape(targets.size, *x.shape[2:]) for x in (hidden, targets, weights))
        settings = _Settings(vocab_size, vocab_axes, chunk_logits(platform, len(head)), cap, z_weight)
        return _shard_loss(head.astype(hidden.dtype), *flat, settings)[None]

    if axes := row_axes + vocab_axes:
        # The check of varying axes cannot follow `per_replica`.
        local = jax.shard_map(
            local, in_specs=(rows, vocab, rows, rows), out_specs=PartitionSpec(axes), check_vma=False
        )
    if spec(("vocab", "embed"), head.shape)[1]:
        hidden, head = _gradients_together(hidden, head)
    loss, z_loss = local(hidden, gathered(head, ("vocab", "embed")), targets, weights).sum(0)
    return loss, z_loss


@jax.custom_vjp
def _gradients_together(hidden: Array, head: Array) -> tuple[Array, Array]:
    """Or XLA scatters the head's gradient last, and holds it whole through all the layers' backward pass."""
    return hidden, head


_gradients_together.defvjp(lambda *both: (both, None), lambda _, both: jax.lax.optimization_barrier(both))


def _loss_and_gradients(
    head: Float[Array, "vocab embed"],
    hidden: Float[Array, "tokens embed"],
    targets: Int[Array, " tokens"],
    weights: Float[Array, " tokens"],
    settings: _Settings,
) -> tuple[Float[Array, "2"], tuple[Array, Array]]:
    """Both losses of the targets that fall in this shard of the vocabulary, and the gradients of the whole."""
    vocab_size, vocab_axes, most, cap, z_weight = settings
    vocab_ids = jnp.arange(len(head)) + (jax.lax.axis_index(vocab_axes) * len(head) if vocab_axes else 0)

    def chunk(d_head: Array, tokens: tuple[Array, Array, Array]) -> tuple[Array, tuple[list[Array], Array]]:
        x, target, weight = tokens
        logits = soft_cap(jnp.einsum("te,ve->tv", x, head, preferred_element_type=jnp.float32), cap)
        slope = 1 - (logits / cap) ** 2 if cap else 1
        if len(head) * jax.lax.axis_size(vocab_axes) > vocab_size:
            logits = jnp.where(vocab_ids < vocab_size, logits, -jnp.inf)
        peak = jax.lax.pmax(logits.max(-1), vocab_axes)
        unnormalised = jnp.exp(logits - peak[:, None])
        total = jax.lax.psum(unnormalised.sum(-1), vocab_axes)

        index = target - vocab_ids[0]
        here = (index >= 0) & (index < len(head))
        picked = jnp.take_along_axis(logits, index[:, None], -1, mode="clip")[:, 0]
        log_z = jnp.log(total) + peak
        loss = [jnp.where(here, weight * each, 0).sum() for each in (log_z - picked, z_weight * log_z**2)]

        d_log_z = weight * (1 + 2 * z_weight * log_z) if z_weight else weight
        d_logits = (
            unnormalised * (d_log_z / total)[:, None] - (vocab_ids == target[:, None]) * weight[:, None]
        )
        d_logits = (d_logits * slope).astype(x.dtype)
        d_head += jnp.einsum("tv,te->ve", d_logits, x, preferred_element_type=jnp.float32)
        return d_head, (loss, d_logits @ head)

    count = -(-len(hidden) * len(head) // most)
    size = -(-len(hidden) // count)

    def split(x: Array) -> Array:
        padding = [(0, count * size - len(x))] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding).reshape(count, size, *x.shape[1:])

    chunks = (split(hidden), split(targets), split(weights))
    d_head, (losses, d_hidden) = jax.lax.scan(chunk, jnp.zeros_like(head, jnp.float32), chunks)
    return jnp.stack([each.sum() for each in losses]), (
        d_head,
        d_hidden.reshape(count * size, -1)[: len(hidden)],
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _shard_loss(head: Array, hidden: Array, targets: Array, weights: Array, settings: _Settings) -> Array:
    return _loss_and_gradients(head, hidden, targets, weights, settings)[0]


def _scale_gradients(
    _settings: _Settings, gradients: tuple[Array, Array], scales: Float[Array, "2"]
) -> tuple:
    dtype = gradients[1].dtype
    return *((gradient * scales[0]).astype(dtype) for gradient in gradients), None, None


_shard_loss.defvjp(_loss_and_gradients, _scale_gradients)
