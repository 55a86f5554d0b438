"""Norms. Their statistics are float32 whatever the activations are."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, offset: int = 0) -> None:
        """The scale is stored less `offset`."""
        self.scale = nnx.Param(jnp.ones(width) - offset, axes=(None,))
        self.eps, self.offset = eps, offset

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "*rows embed"]) -> Float[Array, "*rows embed"]:
        scale = self.scale[...] + self.offset if self.offset else self.scale[...]
        return (_unit_rms(x.astype(jnp.float32), self.eps) * scale).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.scale = nnx.Param(jnp.ones(width), axes=(None,))
        self.bias = nnx.Param(jnp.zeros(width), axes=(None,))
        self.eps = eps

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "*rows embed"]) -> Float[Array, "*rows embed"]:
        wide = x.astype(jnp.float32)
        centred = wide - wide.mean(-1, keepdims=True)
        return (_unit_rms(centred, self.eps) * self.scale[...] + self.bias[...]).astype(x.dtype)


class WeightlessNorm(nnx.Module):
    def __init__(self, eps: float) -> None:
        self.eps = eps

    @jax.named_scope("norm")
    def __call__(self, x: Float[Array, "*rows embed"]) -> Float[Array, "*rows embed"]:
        return _unit_rms(x.astype(jnp.float32), self.eps).astype(x.dtype)


type Norm = RMSNorm | LayerNorm | WeightlessNorm


def _unit_rms(x: Float[Array, "*rows embed"], eps: float) -> Float[Array, "*rows embed"]:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
