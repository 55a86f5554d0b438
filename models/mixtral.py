"""Mixtral (arXiv:2401.04088), and Qwen 3's mixtures of experts (arXiv:2505.09388)."""

from flax import nnx

from ..configs.families.mixtral import MixtralConfig
from .hub.names import Names, Tensor
from .layers.experts import Experts
from .llama import LAYER, Llama


def _with_experts(mlp: str, **matrices: str) -> Names:
    experts = {
        f"mlp.{ours}": Tensor(f"{mlp}.experts.{{}}.{theirs}.weight", transposed=True)
        for ours, theirs in matrices.items()
    }
    return Llama.names.and_in_blocks(LAYER, {"mlp.router": f"{mlp}.gate", **experts})


class Mixtral(Llama):
    names = _with_experts("block_sparse_moe", gate="w1", up="w3", down="w2")

    @staticmethod
    def make_mlp(config: MixtralConfig, rngs: nnx.Rngs) -> Experts:
        return Experts(config, rngs=rngs)


class Qwen3Moe(Mixtral):
    names = _with_experts("mlp", gate="gate_proj", up="up_proj", down="down_proj")
