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
from ..kernels.attention.dispatch import attend
from ..kernels.attention.plain import Keys, MaskSpec, Queries, masked_attention
from .linear import Linear
from .norms import Norm
from .rotary import Rotary


class AttentionSpec(NamedTuple):
    """All that may differ between layers whose weights are stacked."""

    mask_spec: MaskSpec
    rotary: Rotary | None = None


class Attention(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        specs: Sequence[AttentionSpec] | None = None,
        *,
        qkv_bias: bool = True,
        out_bias: bool = True,
        head_norm: Callable[[], Norm] | None = None,
        scale_dim: float | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        """`specs` has one for each layer."""

        def project(heads: int) -> Linear:
            shape = (config.d_model, heads * config.head_dim)
            return Linear(shape, ("embed", "heads"), config.init_std, bias=qkv_bias, rngs=rngs)

        self.query, self.key, self.value = map(project, (config.heads, config.kv_heads, config.kv_heads))
        shape = (config.heads * config.head_dim, config.d_model)
        self.out = Linear(shape, ("heads", "embed"), config.residual_std, bias=out_bias, rngs=rngs)
        self.query_norm, self.key_norm = (head_norm(), head_norm()) if head_norm else (None, None)
        self.head_dim, self.scale = config.head_dim, (scale_dim or config.head_dim) ** -0.5
        self.specs = nnx.static(
            tuple(specs or [AttentionSpec(MaskSpec(config.sliding_window, config.causal))])
        )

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
        distinct = list(dict.fromkeys(self.specs))
        kinds = [
            functools.partial(_attention_core, attention_spec, self.scale, context)
            for attention_spec in distinct
        ]
        if len(kinds) == 1:
            attended = kinds[0](*qkv)
        else:
            mine = jnp.array([*map(distinct.index, self.specs)]).at[context.layer].get(mode="clip")
            attended = jax.lax.switch(mine, kinds, *qkv)
        return self.out(attended.reshape(*rows, -1), context)


@jax.named_scope("mix")
def _attention_core(
    attention_spec: AttentionSpec, scale: float, context: Context, q: Queries, k: Keys, v: Keys
) -> Queries:
    mask_spec, rotary = attention_spec
    if rotary:
        q, k = rotary(q, context.positions), rotary(k, context.positions)
    kv_cache, layer, q = context.kv_cache, context.layer, q * scale
    if kv_cache is None:
        return attend(q, k, v, context.segment_ids, mask_spec, context.compute)
    new = jax.ds(kv_cache.filled, q.shape[1])
    kv_cache.keys[layer, :, new], kv_cache.values[layer, :, new] = k, v
    visible = mask_spec.in_reach(context.positions[..., None], jnp.arange(kv_cache.keys.shape[2]))
    return masked_attention(q, kv_cache.keys[layer], kv_cache.values[layer], visible, mask_spec.cap)
