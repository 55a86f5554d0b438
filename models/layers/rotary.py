"""Rotary positions (arXiv:2104.09864), in Hugging Face's layout: element i turns with element i + half."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...configs.model.rope import RopeScaling


@dataclass(frozen=True)
class Rotary:
    theta: float
    scaling: RopeScaling | None = None
    fraction: float = 1
    """The first so much of a head turns, as if it were a head of its own."""
    proportional: bool = False
    """Then that share of the whole head's frequencies turn instead: the fastest."""

    def __call__(
        self,
        x: Float[Array, "batch length heads head_dim"],
        positions: Int[Array, "batch length"],
        document_lengths: Int[Array, "batch length"] | int = 0,
    ) -> Float[Array, "batch length heads head_dim"]:
        width = x.shape[-1] if self.proportional else int(x.shape[-1] * self.fraction)
        angles = positions[:, :, None, None] * self._frequencies(width // 2, document_lengths)
        magnitude = self.scaling.magnitude if self.scaling else 1
        cos, sin = magnitude * jnp.cos(angles), magnitude * jnp.sin(angles)
        first, second, rest = jnp.split(x.astype(jnp.float32), [width // 2, width], axis=-1)
        turned = [first * cos - second * sin, second * cos + first * sin, rest]
        return jnp.concatenate(turned, -1).astype(x.dtype)

    def _frequencies(self, count: int, document_lengths: Array | int) -> Array | np.ndarray:
        frequencies, scaling = self.theta ** -(np.arange(count) / count), self.scaling
        if self.proportional:
            frequencies[int(self.fraction * count) :] = 0
        if not scaling:
            return frequencies.astype(np.float32)
        if scaling.rope_type == "longrope":
            short, long = (
                np.float32(frequencies / np.array(each))
                for each in (scaling.short_factor, scaling.long_factor)
            )
            is_long = jnp.asarray(document_lengths > scaling.original_max_position_embeddings)
            return jnp.where(is_long[..., None, None], long, short)
        kept = self._kept(frequencies, scaling)
        return (frequencies * (kept + (1 - kept) / scaling.factor)).astype(np.float32)

    def _kept(self, frequencies: np.ndarray, scaling: RopeScaling) -> np.ndarray | float:
        """How far each frequency is spared, by how often it turns within the original length."""
        count, circles = len(frequencies), scaling.original_max_position_embeddings / (2 * np.pi)
        if scaling.rope_type == "llama3":
            return np.interp(
                frequencies * circles, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1]
            )
        if scaling.rope_type == "linear":
            return 0
        turns = scaling.beta_fast or 32, scaling.beta_slow or 1
        first, last = (count * math.log(circles / each, self.theta) for each in turns)
        if scaling.truncate is not False:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * count - 1)
        return 1 - np.clip((np.arange(count) - first) / (last - first or 0.001), 0, 1)
