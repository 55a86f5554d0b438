"""Mixtral (arXiv:2401.04088), and Qwen 3's mixtures of experts (arXiv:2505.09388)."""

from flax import nnx

from ...configs.families.mixtral import MixtralConfig
from ...configs.families.qwen import Qwen3MoeConfig
from ..layers.experts import Experts
from .hub_names import Names, Tensor
from .llama import LAYER, Llama


def _with_experts(mlp: str, **matrices: str) -> Names:
    experts = {
        f"mlp.{ours}": Tensor(f"{mlp}.experts.{{}}.{hf_tensor}.weight", transposed=True)
        for ours, hf_tensor in matrices.items()
    }
    return Llama.names.and_in_blocks(LAYER, {"mlp.router": f"{mlp}.gate", **experts})


class Mixtral(Llama):
    config_class = MixtralConfig
    names = _with_experts("block_sparse_moe", gate="w1", up="w3", down="w2")

    def make_mlp(self, config: MixtralConfig, rngs: nnx.Rngs) -> Experts:
        return Experts(config, rngs=rngs)


class Qwen3Moe(Mixtral):
    config_class = Qwen3MoeConfig
    names = _with_experts("mlp", gate="gate_proj", up="up_proj", down="down_proj")
