"""A Llama whose gradient is NaN under a finite loss, for docs/debugging.md."""

import jax.numpy as jnp
from flax import nnx

from meshrun.configs.families import LlamaConfig
from meshrun.models import MLP, Llama


class RootedLlama(Llama):
    def make_mlp(self, config: LlamaConfig, rngs: nnx.Rngs) -> MLP:
        return MLP(config, lambda x: jnp.sqrt(jnp.abs(x) + x), bias=config.mlp_bias, rngs=rngs)
