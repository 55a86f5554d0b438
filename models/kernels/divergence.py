"""Two models' heads and the KL divergence between them in one, so that neither's logits ever exist at once.

With logits a and b, KL(a, b) = E_a[a - b] - logsumexp(a) + logsumexp(b). Each chunk of the vocabulary gives
these three for its own ids, and the backward pass computes its logits again.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...configs.step import CHUNK_LOGITS
from ...sharding.axes import constrain, gathered, shard_count, spec
from ...sharding.vocabulary import in_chunks
from .attention.plain import soft_cap
from .matmul import wide_einsum

_NEVER = -1e30  # Finite, because a whole chunk may be padding.


class LazyLogits(NamedTuple):
    """Rows of `head` from `vocab_size` on are padding."""

    hidden: Float[Array, "batch length embed"]
    head: Float[Array, "padded_vocab embed"]
    vocab_size: int
    cap: float | None = None


@jax.named_scope("loss")
def divergence_and_cross_entropy(
    student: LazyLogits,
    teacher: LazyLogits,
    targets: Int[Array, "batch length"],
    platform: str,
    temperature: float = 1.0,
    reverse: bool = False,
    head_dtype: Any = None,
) -> tuple[Float[Array, "batch length"], Float[Array, "batch length"]]:
    """KL(teacher, student) or its reverse at the temperature, and the student's plain loss on the targets.

    They are compared on the ids that both have. A student with more also pays -log of its probability of those:
    that completes the forward divergence, and stands in for the reverse one's infinity.
    """
    tokens = targets.size // shard_count(*spec(("batch", "length"), targets.shape))
    most_rows, rows = CHUNK_LOGITS[platform] // (2 * tokens), len(student.head)
    # With as many rows as the student's, each id falls in the same chunk and shard.
    teacher_head = jnp.pad(teacher.head[:rows], [(0, max(rows - len(teacher.head), 0)), (0, 0)])
    teacher_chunks, _ = in_chunks(jax.lax.stop_gradient(teacher_head), most_rows)
    student_chunks, chunk_ids = in_chunks(student.head, most_rows)

    def for_each_shard(hidden: Array) -> Array:
        copies = jnp.broadcast_to(hidden, (chunk_ids.shape[1], *hidden.shape))
        return constrain(copies, "vocab", "batch", "length", None)

    def logits_of(model: LazyLogits, copies: Array, head: Array) -> Array:
        head = gathered(head, ("vocab", None, "embed"))
        logits = wide_einsum("sble,sve->sblv", copies.astype(model.hidden.dtype), head)
        return constrain(soft_cap(logits, model.cap), "vocab", "batch", "length", None)

    # In float32, so that the gradient adds up exactly, and across shards only once.
    student_copies = for_each_shard(student.hidden.astype(jnp.float32))
    teacher_copies = for_each_shard(jax.lax.stop_gradient(teacher.hidden))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def chunk(part: tuple[Array, Array, Array]) -> tuple[tuple[Array, ...], Array, Array]:
        ids = part[2][:, None, None]
        own, shared = ids < student.vocab_size, ids < min(student.vocab_size, teacher.vocab_size)
        ours = logits_of(student, student_copies, part[0].astype(head_dtype or student.hidden.dtype))
        theirs = logits_of(teacher, teacher_copies, part[1])
        a, b = (
            jnp.where(shared, logits / temperature, _NEVER)
            for logits in ((ours, theirs) if reverse else (theirs, ours))
        )
        whole = jnp.where(own, ours / temperature, _NEVER)
        totals = tuple(jax.nn.logsumexp(x, -1) for x in (a, b, whole, jnp.where(own, ours, _NEVER)))
        gap = (jax.nn.softmax(a) * (a - b)).sum(-1)
        return totals, gap, jnp.where(ids == targets[..., None], ours, 0).sum(-1)

    totals, gaps, picked = jax.lax.map(chunk, (student_chunks, teacher_chunks, chunk_ids))
    a, b, whole, plain = (jax.nn.logsumexp(each, (0, 1)) for each in totals)
    divergence = (jax.nn.softmax(totals[0], (0, 1)) * gaps).sum((0, 1)) - a + b
    if student.vocab_size > teacher.vocab_size:
        divergence += whole - (a if reverse else b)
    return divergence, plain - picked.sum((0, 1))
