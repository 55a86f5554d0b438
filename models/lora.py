"""Low-rank adapters (arXiv:2106.09685), for any model that is made of our `Linear`."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import PyTree

from ..common.errors import InputError
from ..configs.model import LoraConfig
from .layers.linear import Adapter, Linear
from .trees import TreePath


def add_adapters(model: nnx.Module, config: LoraConfig, rngs: nnx.Rngs) -> None:
    targets = [
        module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, Linear) and set(path).intersection(config.targets)
    ]
    if not targets:
        raise InputError(
            f"model.lora.targets={list(config.targets)} matches no projection of this model. "
            "Add `attention`, or train without adapters."
        )
    for linear in targets:
        linear.adapter = Adapter(linear.weight, config.rank, config.alpha / config.rank, rngs=rngs)


def is_trained(path: TreePath) -> bool:
    return "adapter" in path or path[0] == "classifier"


def merged(weights: PyTree, config: LoraConfig) -> PyTree:
    """The weights of a model without adapters that computes the same."""
    if not isinstance(weights, dict):
        return weights
    rest = {name: merged(child, config) for name, child in weights.items() if name != "adapter"}
    if adapter := weights.get("adapter"):
        change = jnp.matmul(adapter["up"], adapter["down"], precision="highest")
        rest["weight"] = rest["weight"] + config.alpha / config.rank * change
    return rest
