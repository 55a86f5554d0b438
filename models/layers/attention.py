"""Causal self-attention with grouped queries."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ...configs.model import ModelConfig
from ...sharding.axes import constrain
from ..context import Context
from ..kernels.attention import attend
from ..kernels.plain_attention import Keys, Queries, in_reach, masked_attention
from .linear import Linear
from .rotary import Rotary


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, *, rotary: Rotary | None, bias: bool, rngs: nnx.Rngs) -> None:
        def project(heads: int) -> Linear:
            shape = (config.d_model, heads * config.head_dim)
            return Linear(shape, ("embed", "heads"), config.init_std, bias=bias, rngs=rngs)

        self.query, self.key, self.value = (
            project(config.heads),
            project(config.kv_heads),
            project(config.kv_heads),
        )
        shape = (config.heads * config.head_dim, config.d_model)
        self.out = Linear(shape, ("heads", "embed"), config.residual_std, bias=bias, rngs=rngs)
        self.head_dim, self.rotary, self.window = config.head_dim, rotary, config.sliding_window

    def __call__(
        self, x: Float[Array, "batch length embed"], context: Context
    ) -> Float[Array, "batch length embed"]:
        rows = x.shape[:2]

        def heads(project: Linear) -> Array:
            # With fewer heads than shards, this gathers them before the rotation would split them further.
            return constrain(
                project(x, context).reshape(*rows, -1, self.head_dim), "batch", "length", "heads", None
            )

        q, k, v = heads(self.query), heads(self.key), heads(self.value)
        if self.rotary:
            q, k = self.rotary(q, context.positions), self.rotary(k, context.positions)
        q = q * self.head_dim**-0.5
        if context.cache is None:
            mixed = attend(q, k, v, context.segments, self.window, context.compute)
        else:
            mixed = _attend_to_cache(q, k, v, self.window, context)
        return self.out(mixed.reshape(*rows, -1), context)


def _attend_to_cache(q: Queries, k: Keys, v: Keys, window: int | None, context: Context) -> Queries:
    cache, layer = context.cache, context.layer
    assert cache is not None
    new = jax.ds(cache.filled, q.shape[1])
    cache.keys[layer, :, new], cache.values[layer, :, new] = k, v
    visible = in_reach(context.positions[..., None], jnp.arange(cache.keys.shape[2]), window)
    return masked_attention(q, cache.keys[layer], cache.values[layer], visible)
