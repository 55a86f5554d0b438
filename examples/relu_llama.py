"""Llama with another MLP. From this folder: meshrun train quickstart model.family=relu_llama:ReluLlama"""

import jax
from flax import nnx

from meshrun.configs.families import LlamaConfig
from meshrun.models import MLP, Llama


class ReluLlama(Llama):
    """Its gate is a squared ReLU (arXiv:2109.08668)."""

    def make_mlp(self, config: LlamaConfig, rngs: nnx.Rngs) -> MLP:
        return MLP(config, lambda x: jax.nn.relu(x) ** 2, bias=config.mlp_bias, rngs=rngs)
