"""Mixtral (arXiv:2401.04088), and Qwen 3's mixtures of experts (arXiv:2505.09388)."""

from flax import nnx

from ...configs.families.mixtral import MixtralConfig
from ...configs.families.qwen import Qwen3MoeConfig
from ..layers.experts import Experts
from .hub_names import Names, Tensor, Tensors
from .llama import LAYER, Llama


def expert_tensors(
    module: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> Tensors:
    """One for each expert."""
    names = {"gate": gate, "up": up, "down": down}
    return {
        f"mlp.{ours}": Tensor(f"{module}.{{}}.{name}.weight", transposed=True) for ours, name in names.items()
    }


def fused_expert_tensors(module: str, ours: str = "mlp") -> Tensors:
    """Two for all experts of a layer."""
    both = Tensor(f"{module}.gate_up_proj", transposed=True, axis=1)
    down = Tensor(f"{module}.down_proj", transposed=True)
    return {f"{ours}.gate": both, f"{ours}.up": both._replace(part=1), f"{ours}.down": down}


def with_experts(names: Names) -> Names:
    """As Transformers saves them, or else as it holds them."""
    router = {"mlp.router": "mlp.gate"}
    saved = names.and_in_blocks(LAYER, router | expert_tensors("mlp.experts"))
    return saved.or_in_blocks(LAYER, router | fused_expert_tensors("mlp.experts"))


class Mixtral(Llama):
    config_class = MixtralConfig
    names = with_experts(Llama.names).and_in_blocks(
        LAYER,
        {
            "mlp.router": "block_sparse_moe.gate",
            **expert_tensors("block_sparse_moe.experts", "w1", "w3", "w2"),
        },
    )

    def make_mlp(self, config: MixtralConfig, rngs: nnx.Rngs) -> Experts:
        return Experts(config, rngs=rngs)


class Qwen3Moe(Mixtral):
    config_class = Qwen3MoeConfig
    names = with_experts(Llama.names)
