"""Rotary positions (arXiv:2104.09864), in Hugging Face's layout: element i turns with element i + half."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclass(frozen=True)
class Rotary:
    theta: float

    def __call__(
        self, x: Float[Array, "batch length heads head_dim"], positions: Int[Array, "batch length"]
    ) -> Float[Array, "batch length heads head_dim"]:
        half = x.shape[-1] // 2
        frequencies = (self.theta ** -(np.arange(half) / half)).astype(np.float32)
        angles = positions[:, :, None, None] * frequencies
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)
