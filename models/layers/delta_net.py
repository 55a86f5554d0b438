"""The gated delta net (arXiv:2412.06464): linear attention whose state decays, and is corrected at every token."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ...configs.families.qwen3_5 import Qwen3_5Config
from ..context import Cached, Context
from ..kernels.convolution import causal_convolution
from ..kernels.delta_rule import gated_delta_rule
from .attention import split_heads
from .linear import Linear, normal
from .norms import RMSNorm

_MIXED = ("query", "key", "value")


class GatedDeltaNet(nnx.Module):
    def __init__(self, config: Qwen3_5Config, *, rngs: nnx.Rngs) -> None:
        self.shape = nnx.static(shape := config.recurrence)
        keys, values = shape.key_heads * shape.key_dim, shape.heads * shape.value_dim

        def project(outputs: int) -> Linear:
            return Linear(
                (config.d_model, outputs), ("embed", "heads"), config.init_std, bias=False, rngs=rngs
            )

        def taps(channels: int) -> nnx.Param:
            width = config.convolution_width
            return normal((channels, width), ("heads", "taps"), (3 * width) ** -0.5, rngs)

        self.query, self.key, self.value, self.gate = map(project, (keys, keys, values, values))
        self.strength, self.step = project(shape.heads), project(shape.heads)
        self.query_taps, self.key_taps, self.value_taps = map(taps, (keys, keys, values))
        # As in Mamba 2, the heads start with memories of one to a thousand tokens.
        rate, exponent = jax.random.uniform(rngs.params(), (2, shape.heads))
        self.log_rate = nnx.Param(jnp.log1p(15 * rate), axes=(None,))
        self.step_bias = nnx.Param(jnp.log(jnp.expm1(10 ** (2 * exponent - 3))), axes=(None,))
        self.norm = RMSNorm(shape.value_dim, config.norm_eps)
        self.out = Linear(
            (values, config.d_model), ("heads", "embed"), config.residual_std, bias=False, rngs=rngs
        )

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch length embed"], context: Context
    ) -> Float[Array, "batch length embed"]:
        x, segment_ids, cache = context.in_order(x), context.in_order(context.segment_ids), context.kv_cache

        def mixed(name: str, heads: int) -> Array:
            inputs, taps = getattr(self, name)(x, context), getattr(self, f"{name}_taps")[...]
            y, history = causal_convolution(inputs, taps, segment_ids, cache and cache[name])
            if cache:
                cache[name] = history
            return split_heads(jax.nn.silu(y), heads)

        heads, key_heads, key_dim, _ = self.shape
        q, k, v = map(mixed, _MIXED, (key_heads, key_heads, heads))
        steps = jax.nn.softplus(self.step(x, context).astype(jnp.float32) + self.step_bias[...])
        log_decay = -jnp.exp(self.log_rate[...]) * steps
        strength = jax.nn.sigmoid(self.strength(x, context).astype(jnp.float32))
        q, k = _of_length(key_dim**-0.5, q), _of_length(1, k)
        y, state = gated_delta_rule(q, k, v, log_decay, strength, segment_ids, cache and cache["state"])
        if cache:
            cache["state"] = state
        y = self.norm(y).reshape(*x.shape[:2], -1) * jax.nn.silu(self.gate(x, context))
        return context.as_laid_out(self.out(y, context))

    def cached(self, slots: int, dtype: Any) -> dict[str, Cached]:
        heads, _, key_dim, value_dim = self.shape
        taps = {name: getattr(self, f"{name}_taps").shape for name in _MIXED}
        histories = {
            name: Cached((shape[-1] - 1, shape[-2]), (None, "heads"), dtype) for name, shape in taps.items()
        }
        return histories | {"state": Cached((heads, key_dim, value_dim), ("heads", None, None), jnp.float32)}


def _of_length(length: float, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * (length * jax.lax.rsqrt(jnp.square(wide).sum(-1, keepdims=True) + 1e-6))).astype(x.dtype)
