"""Rotary positions (arXiv:2104.09864), in Hugging Face's layout: element i turns with element i + half."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from ...configs.families.llama import RopeScaling


@dataclass(frozen=True)
class Rotary:
    theta: float
    scaling: RopeScaling | None = None

    def __call__(
        self, x: Float[Array, "batch length heads head_dim"], positions: Int[Array, "batch length"]
    ) -> Float[Array, "batch length heads head_dim"]:
        angles = positions[:, :, None, None] * self._frequencies(x.shape[-1] // 2).astype(np.float32)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)

    def _frequencies(self, count: int) -> Float[np.ndarray, " count"]:
        frequencies, scaling = self.theta ** -(np.arange(count) / count), self.scaling
        if not scaling:
            return frequencies
        turns = frequencies * scaling.original_max_position_embeddings / (2 * np.pi)
        bounds = [scaling.low_freq_factor, scaling.high_freq_factor]
        kept = np.interp(turns, bounds, [0, 1]) if scaling.rope_type == "llama3" else 0
        return frequencies * (kept + (1 - kept) / scaling.factor)
