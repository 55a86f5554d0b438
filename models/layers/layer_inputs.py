"""Per-layer embeddings: each token has a small vector for every layer, which that layer gates into the stream."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ...configs.families.gemma4 import Gemma4Config
from ..context import Context
from .block import Hidden, from_residual
from .linear import Embedding, Linear
from .norms import RMSNorm

LAYER_INPUTS = "layer_inputs"


class LayerInputs(nnx.Module):
    """Half from a table, and half from the token's ordinary embedding."""

    def __init__(self, config: Gemma4Config, *, rngs: nnx.Rngs) -> None:
        width, std, rows = config.layers * config.layer_input_dim, config.init_std, config.layer_input_vocab
        self.table = Embedding(
            rows or config.padded_vocab, width, "positions" if rows else "vocab", std, rngs=rngs
        )
        self.projection = Linear((config.d_model, width), ("embed", None), std, bias=False, rngs=rngs)
        self.norm, self.width = RMSNorm(config.layer_input_dim, config.norm_eps), config.layer_input_dim

    def __call__(
        self, tokens: Int[Array, "batch length"], embedded: Hidden, context: Context
    ) -> Float[Array, "batch length layers width"]:
        shape, dtype = (*tokens.shape, -1, self.width), context.compute.dtype
        looked_up = self.table(tokens, context).reshape(shape) * self.width**0.5
        projected = (
            self.projection(embedded.astype(dtype), context).reshape(shape) * embedded.shape[-1] ** -0.5
        )
        return ((self.norm(projected) + looked_up) * 0.5**0.5).astype(dtype)


class LayerInputGate(nnx.Module):
    def __init__(self, config: Gemma4Config, *, rngs: nnx.Rngs) -> None:
        shape = (config.d_model, config.layer_input_dim)
        self.gate = Linear(shape, ("embed", "mlp"), config.init_std, bias=False, rngs=rngs)
        self.out = Linear((shape[1], shape[0]), ("mlp", "embed"), config.residual_std, bias=False, rngs=rngs)
        self.norm = RMSNorm(config.d_model, config.norm_eps)

    def __call__(self, x: Hidden, context: Context) -> Hidden:
        mine = jax.lax.dynamic_index_in_dim(
            context.shared[LAYER_INPUTS], jnp.asarray(context.layer), 2, False
        )
        return self.norm(self.out(jax.nn.gelu(self.gate(from_residual(x), context)) * mine, context))
