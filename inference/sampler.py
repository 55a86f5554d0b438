"""From logits to a token."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

_BLOCK = 256


@dataclass(frozen=True)
class Sampler:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __call__(
        self, key: Key[Array, ""], logits: Float[Array, " vocab"]
    ) -> tuple[Int[Array, ""], Float[Array, ""]]:
        """With its log-probability at the temperature, or at 1 if greedy, before `top_k` and `top_p` cut the rest."""
        logits = logits / (self.temperature or 1)
        # Choosing a block and then a token in it takes a hundredth of the random numbers, or of a slow `argmax`.
        blocks = jnp.pad(logits, (0, -len(logits) % _BLOCK), constant_values=-jnp.inf).reshape(-1, _BLOCK)
        peaks = blocks.max(1)
        masses = jnp.log(jnp.exp(blocks - peaks.max()).sum(1))
        if self.temperature == 0:
            token = (block := peaks.argmax()) * _BLOCK + blocks[block].argmax()
        elif self.top_k is None and self.top_p == 1:
            outer, inner = jax.random.split(key)
            block = jax.random.categorical(outer, masses)
            token = block * _BLOCK + jax.random.categorical(inner, blocks[block])
        else:
            best, vocab_ids = jax.lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
            shares = jax.nn.softmax(best)
            likelier = shares.cumsum() - shares
            token = vocab_ids[jax.random.categorical(key, jnp.where(likelier < self.top_p, best, -jnp.inf))]
        return token, logits[token] - peaks.max() - jax.nn.logsumexp(masses)
