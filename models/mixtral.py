"""Mixtral (arXiv:2401.04088)."""

from flax import nnx

from ..configs.families.mixtral import MixtralConfig
from .layers.experts import Experts
from .llama import Llama


class Mixtral(Llama):
    @staticmethod
    def make_mlp(config: MixtralConfig, rngs: nnx.Rngs) -> Experts:
        return Experts(config, rngs=rngs)
