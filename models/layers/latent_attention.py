"""Multi-head latent attention (arXiv:2405.04434): all keys and values are expanded from one narrow vector."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from ...configs.families.deepseek import DeepseekV3Config
from ...sharding.axes import Axes, constrain
from ..context import Cached, Context
from ..kernels.attention.cached import Slots, cached_attention
from ..kernels.attention.dispatch import attend
from ..kernels.attention.plain import Queries
from .attention import AttentionSpec, by_spec, split_heads
from .linear import Linear
from .norms import Norm


class LatentAttention(nnx.Module):
    def __init__(
        self,
        config: DeepseekV3Config,
        specs: Sequence[AttentionSpec],
        norm: Callable[[int], Norm],
        *,
        rngs: nnx.Rngs,
    ) -> None:
        width, heads, rank = config.d_model, config.heads, config.query_rank
        self.heads, self.kv_rank, self.rope_dim = heads, config.kv_rank, config.rope_head_dim
        self.plain_dim = config.head_dim - config.rope_head_dim

        def linear(
            shape: tuple[int, int], axes: Axes, bias: bool = False, std: float = config.init_std
        ) -> Linear:
            return Linear(shape, axes, std, bias=bias, rngs=rngs)

        def narrow(outputs: int) -> Linear:
            # Split over `tensor` and gathered afterwards, or each of its shards would do the whole matmul.
            return linear((width, outputs), ("embed", "heads"), config.attention_bias)

        to_queries = linear((rank or width, heads * config.head_dim), ("embed", "heads"))
        self.query = None if rank else to_queries
        if rank:
            self.query_latent, self.query_norm, self.query_expansion = narrow(rank), norm(rank), to_queries
        self.kv_latent, self.kv_norm = narrow(self.kv_rank + self.rope_dim), norm(self.kv_rank)
        shape = (self.kv_rank, heads * (self.plain_dim + config.value_head_dim))
        self.kv_expansion = linear(shape, ("embed", "heads"))
        shape = (heads * config.value_head_dim, width)
        self.out = linear(shape, ("heads", "embed"), config.attention_bias, config.residual_std)
        # The latent has its norm already, and one on the expanded keys could not be folded into the queries.
        self.query_head_norm = norm(config.head_dim) if config.qk_norm else None
        self.rope_key_norm = norm(self.rope_dim) if config.qk_norm else None
        yarn = config.rope_scaling
        self.scale = config.head_dim**-0.5 * (yarn.temperature(yarn.mscale_all_dim or 0) ** 2 if yarn else 1)
        self.interleaved, self.specs = config.interleaved_rope, nnx.static(tuple(specs))

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch length embed"], context: Context
    ) -> Float[Array, "batch length embed"]:
        def whole(projection: Linear) -> Array:
            return constrain(projection(x, context), "batch", "length", None)

        if self.query:
            q = self.query(x, context)
        else:
            q = self.query_expansion(self.query_norm(whole(self.query_latent)), context)
        latent, k_rope = jnp.split(whole(self.kv_latent), [self.kv_rank], axis=-1)
        q, latent = split_heads(q, self.heads), self.kv_norm(latent)
        if self.query_head_norm and self.rope_key_norm:
            q, k_rope = self.query_head_norm(q), self.rope_key_norm(k_rope)
        mix = functools.partial(self._mix, context, q, latent, k_rope[:, :, None])
        return self.out(by_spec(self.specs, mix, context).reshape(*x.shape[:2], -1), context)

    def cached(self, slots: int, dtype: Any) -> dict[str, Cached]:
        return {"latents": Cached((1, slots, self.kv_rank + self.rope_dim), (None,) * 3, dtype)}

    def _mix(
        self, context: Context, q: Queries, latent: Array, k_rope: Array, spec: AttentionSpec
    ) -> Queries:
        def rotated(x: Array) -> Array:
            halves = (
                x.reshape(*x.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(x.shape) if self.interleaved else x
            )
            return spec.rotated(halves, context)

        q_plain, q_rope = jnp.split(q * self.scale, [self.plain_dim], axis=-1)
        q_rope, k_rope = rotated(q_rope), rotated(k_rope)
        if (cache := context.kv_cache) is None:
            kv = split_heads(self.kv_expansion(latent, context), self.heads)
            k_plain, v = jnp.split(kv, [self.plain_dim], axis=-1)
            k = jnp.concatenate([k_plain, jnp.broadcast_to(k_rope, q_rope.shape)], -1)
            q = jnp.concatenate([q_plain, q_rope], -1)
            return attend(q, k, v, context.segment_ids, spec.mask_spec, context.compute)

        # The cache holds only latents, so the queries are taken to them and the results expanded afterwards.
        cache.write("latents", context.positions, jnp.concatenate([latent[:, :, None], k_rope], -1))
        expansion = self.kv_expansion.matrix(q, context).reshape(self.heads, -1, self.kv_rank)
        to_keys, to_values = jnp.split(expansion, [self.plain_dim], axis=1)
        q = jnp.concatenate([jnp.einsum("blhd,hdr->blhr", q_plain, to_keys), q_rope], -1)
        latents = cache.reader("latents")

        def read(first: Array | int, count: int) -> tuple[Slots, Slots]:
            return (block := latents(first, count)), block[..., : self.kv_rank]

        mixed = cached_attention(q, read, context.positions, spec.mask_spec, None, context.compute.platform)
        return jnp.einsum("blhr,hdr->blhd", mixed, to_values)
