"""Low-rank adapters (arXiv:2106.09685), for any model that is made of our `Linear` and `Experts`."""

import dataclasses
import zlib
from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from ..common.errors import InputError
from ..configs.model import LoraConfig
from ..configs.model.layers import Matrix
from .context import Context
from .families.hub_names import Names
from .layers.block import dropout
from .layers.delta_net import GatedDeltaNet
from .layers.experts import MATRICES, Experts
from .layers.linear import Adapter, Linear
from .trees import TreePath, dotted


def add_adapters(model: nnx.Module, config: LoraConfig, names: Names | None, rngs: nnx.Rngs) -> None:
    modules = dict(nnx.iter_modules(model))
    matrices = {
        path: _described(path, module, names)
        for path, module in modules.items()
        if isinstance(module, Linear | Experts) and not _outside_blocks(path, names)
    }
    try:
        config.check_among([*matrices.values()])
    except ValueError as error:
        raise InputError(f"{error}.") from None
    for path in (path for path, described in matrices.items() if config.adapts(*described)):
        module = modules[path]
        if isinstance(module, Experts):
            module.adapter = nnx.data(
                {
                    name: Adapter(getattr(module, name), config, inputs_first=True, rngs=rngs)
                    for name in MATRICES
                }
            )
        elif isinstance(module, Linear):
            in_order = isinstance(modules.get(path[:-1]), GatedDeltaNet)
            drop = _InputDropout(config.dropout, zlib.crc32(dotted(path).encode()) >> 1, in_order)
            module.adapter = Adapter(module.weight, config, drop if config.dropout else None, rngs=rngs)


def is_trained(path: TreePath) -> bool:
    return "adapter" in path or path[0] == "classifier"


def adapter_of(path: TreePath) -> TreePath:
    """Where a weight's adapter would be. Its halves are `down` and `up`."""
    return (*path[:-1], "adapter") if path[-1] == "weight" else (*path[:-1], "adapter", path[-1])


def adapter_change(path: TreePath, adapter: PyTree[Array], config: LoraConfig) -> Array:
    """What it adds to the weight at `path`, for a layer or a stack of them."""
    change = config.alpha / config.rank * jnp.matmul(adapter["up"], adapter["down"], precision="highest")
    return change if path[-1] == "weight" else change.mT


@dataclass(frozen=True)
class _InputDropout:
    rate: float
    site: int
    in_order: bool
    """Whether the layer has undone the order in which context parallelism deals out a row."""

    def __call__(self, x: Array, context: Context) -> Array:
        if self.in_order:
            context = dataclasses.replace(
                context, compute=dataclasses.replace(context.compute, balanced=False)
            )
        return dropout(x, self.rate, context.fork(self.site))


def _outside_blocks(path: TreePath, names: Names | None) -> bool:
    """Of a family. A model of the user's own may keep its layers anywhere."""
    return bool(names) and not {"stack", "attention", "mlp"}.intersection(path)


def _described(path: TreePath, module: Linear | Experts, names: Names | None) -> tuple[Matrix, str | None]:
    """By its name in a block of Transformers. What has none there goes by our own path."""
    if isinstance(module, Experts):
        experts, inputs, outputs = module.gate.shape[-3:]
        return Matrix("experts.gate_proj", inputs, outputs, experts), "mlp"
    try:
        name = names.find(dotted((*path, "weight"))).name if names else ""
    except KeyError:
        name = ""
    name = name.partition("{}.")[2].removesuffix(".weight") or dotted(("model", *path))
    part = next((each for each in ("attention", "mlp") if each in path), None)
    return Matrix(name, *module.weight.shape[:-3:-1]), part
