"""Self-attention with grouped queries."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ...configs.model import ModelConfig
from ...sharding.axes import constrain
from ..context import Context
from ..kernels.attention import attend
from ..kernels.plain_attention import Keys, Queries, Rule, masked_attention
from .linear import Linear
from .norms import Norm
from .rotary import Rotary


class Manner(NamedTuple):
    """All that may differ between layers whose weights are stacked."""

    rule: Rule
    rotary: Rotary | None = None


class Attention(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        manners: Sequence[Manner] | None = None,
        *,
        qkv_bias: bool = True,
        out_bias: bool = True,
        head_norm: Callable[[], Norm] | None = None,
        scale_dim: float | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        """`manners` has one for each layer."""

        def project(heads: int) -> Linear:
            shape = (config.d_model, heads * config.head_dim)
            return Linear(shape, ("embed", "heads"), config.init_std, bias=qkv_bias, rngs=rngs)

        self.query, self.key, self.value = map(project, (config.heads, config.kv_heads, config.kv_heads))
        shape = (config.heads * config.head_dim, config.d_model)
        self.out = Linear(shape, ("heads", "embed"), config.residual_std, bias=out_bias, rngs=rngs)
        self.query_norm, self.key_norm = (head_norm(), head_norm()) if head_norm else (None, None)
        self.head_dim, self.scale = config.head_dim, (scale_dim or config.head_dim) ** -0.5
        self.manners = nnx.static(tuple(manners or [Manner(Rule(config.sliding_window, config.causal))]))

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch length embed"], context: Context
    ) -> Float[Array, "batch length embed"]:
        rows = x.shape[:2]

        def heads(project: Linear, norm: Norm | None) -> Array:
            split = project(x, context).reshape(*rows, -1, self.head_dim)
            # With fewer heads than shards, this gathers them before the rotation would split them further.
            split = constrain(split, "batch", "length", "heads", None)
            return norm(split) if norm else split

        qkv = heads(self.query, self.query_norm), heads(self.key, self.key_norm), heads(self.value, None)
        distinct = list(dict.fromkeys(self.manners))
        ways = [functools.partial(_mix, manner, self.scale, context) for manner in distinct]
        if len(ways) == 1:
            mixed = ways[0](*qkv)
        else:
            mine = jnp.array([*map(distinct.index, self.manners)]).at[context.layer].get(mode="clip")
            mixed = jax.lax.switch(mine, ways, *qkv)
        return self.out(mixed.reshape(*rows, -1), context)


@jax.named_scope("mix")
def _mix(manner: Manner, scale: float, context: Context, q: Queries, k: Keys, v: Keys) -> Queries:
    rule, rotary = manner
    if rotary:
        q, k = rotary(q, context.positions), rotary(k, context.positions)
    cache, layer, q = context.cache, context.layer, q * scale
    if cache is None:
        return attend(q, k, v, context.segments, rule, context.compute)
    new = jax.ds(cache.filled, q.shape[1])
    cache.keys[layer, :, new], cache.values[layer, :, new] = k, v
    visible = rule.in_reach(context.positions[..., None], jnp.arange(cache.keys.shape[2]))
    return masked_attention(q, cache.keys[layer], cache.values[layer], visible, rule.cap)
