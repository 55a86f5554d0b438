"""Self-attention with grouped queries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ...configs.model import ModelConfig
from ...sharding.axes import constrain
from ..context import Cached, Context
from ..kernels.attention.cached import Slots, cached_attention
from ..kernels.attention.dispatch import attend
from ..kernels.attention.plain import Keys, MaskSpec, Queries
from .linear import Linear
from .norms import Norm, RMSNorm
from .rotary import Rotary


class AttentionSpec(NamedTuple):
    """All that may differ between layers whose weights are stacked."""

    mask_spec: MaskSpec
    rotary: Rotary | None = None

    def rotated(self, x: Queries, context: Context) -> Queries:
        if not (rotary := self.rotary):
            return x
        by_length = rotary.scaling and rotary.scaling.long_factor
        return (
            rotary(x, context.positions, context.document_lengths)
            if by_length
            else rotary(x, context.positions)
        )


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
        gated: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        """`specs` has one for each layer. If `gated`, each query comes with a gate for its head's result."""

        def project(heads: int) -> Linear:
            shape = (config.d_model, heads * config.head_dim)
            return Linear(shape, ("embed", "heads"), config.init_std, bias=qkv_bias, rngs=rngs)

        self.query = project(config.heads * (2 if gated else 1))
        self.key: Linear | None = project(config.kv_heads)
        self.value: Linear | None = project(config.kv_heads)
        """Without one, the keys' projection gives the values too."""
        shape = (config.heads * config.head_dim, config.d_model)
        self.out = Linear(shape, ("heads", "embed"), config.residual_std, bias=out_bias, rngs=rngs)
        if config.qk_norm and not head_norm:
            head_norm = functools.partial(RMSNorm, config.head_dim, config.norm_eps)
        self.query_norm: Norm | None = nnx.data(head_norm and head_norm())
        self.key_norm: Norm | None = nnx.data(head_norm and head_norm())
        self.value_norm: Norm | None = nnx.data(None)
        self.sinks: nnx.Param | None = nnx.data(None)
        """A logit for each head, which takes a share of the softmax and adds nothing (arXiv:2309.17453)."""
        self.cache_owner: tuple[str, int] | None = nnx.static(None)
        """For one that has no keys of its own: the run and the place of the layer that has."""
        self.heads, self.kv_heads, self.head_dim = config.heads, config.kv_heads, config.head_dim
        self.scale, self.gated = (scale_dim or config.head_dim) ** -0.5, gated
        self.specs = nnx.static(
            tuple(
                specs or [AttentionSpec(MaskSpec(config.sliding_window, config.causal, config.attention_cap))]
            )
        )

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch length embed"], context: Context, shared: tuple[Keys, Keys] | None = None
    ) -> Float[Array, "batch length embed"]:
        """`shared` is what `keys_and_values` gave, in this layer or another."""
        q, gate = jnp.split(split_heads(self.query(x, context), self.heads), [self.head_dim], axis=-1)
        q = self.query_norm(q) if self.query_norm else q
        mix = functools.partial(self._mix, context, q, shared or self.keys_and_values(x, context))
        attended = by_spec(self.specs, mix, context)
        attended = attended * jax.nn.sigmoid(gate) if self.gated else attended
        return self.out(attended.reshape(*x.shape[:2], -1), context)

    def keys_and_values(
        self, x: Float[Array, "batch length embed"], context: Context
    ) -> tuple[Keys, Keys] | None:
        """Before the rotation."""
        if not self.key:
            return None
        k = split_heads(self.key(x, context), self.kv_heads)
        v = split_heads(self.value(x, context), self.kv_heads) if self.value else k
        return self.key_norm(k) if self.key_norm else k, self.value_norm(v) if self.value_norm else v

    def cached(self, slots: int, dtype: Any) -> dict[str, Cached]:
        each = Cached((self.kv_heads, slots, self.head_dim), ("heads", None, None), dtype)
        return {"keys": each, "values": each} if self.key else {}

    @jax.named_scope("mix")
    def _mix(
        self, context: Context, q: Queries, kv: tuple[Keys, Keys] | None, spec: AttentionSpec
    ) -> Queries:
        cache, sinks = context.kv_cache, None if self.sinks is None else self.sinks[...]
        q = spec.rotated(q, context) * self.scale
        if kv is not None:
            k, v = spec.rotated(kv[0], context), kv[1]
            if cache is None:
                return attend(q, k, v, context.segment_ids, spec.mask_spec, context.compute, sinks)
            cache.write("keys", context.positions, k)
            cache.write("values", context.positions, v)
        assert cache is not None
        cache = cache.at(*self.cache_owner) if self.cache_owner else cache
        readers = cache.reader("keys"), cache.reader("values")

        def read(first: Array | int, count: int) -> tuple[Slots, Slots]:
            return readers[0](first, count), readers[1](first, count)

        return cached_attention(q, read, context.positions, spec.mask_spec, sinks, context.compute.platform)


def split_heads(
    x: Float[Array, "batch length width"], heads: int
) -> Float[Array, "batch length heads head_dim"]:
    # With fewer heads than shards, this gathers them before a rotation would split them further.
    return constrain(x.reshape(*x.shape[:2], heads, -1), "batch", "length", "heads", None)


def by_spec(
    specs: Sequence[AttentionSpec], mix: Callable[[AttentionSpec], Queries], context: Context
) -> Queries:
    """`mix` with this layer's own."""
    distinct = list(dict.fromkeys(specs))
    if len(distinct) == 1:
        return mix(distinct[0])
    mine = jnp.array([*map(distinct.index, specs)]).at[context.layer].get(mode="clip")
    return jax.lax.switch(mine, [functools.partial(mix, spec) for spec in distinct])
