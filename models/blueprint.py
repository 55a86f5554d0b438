"""A model without its weights, so that they can be a plain tree of arrays everywhere else."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Array, Key, PyTree

from ..configs import InputError
from ..configs.families import OwnConfig
from ..configs.imports import import_class
from ..configs.model import ModelConfig
from ..sharding.axes import Axes
from .bert import BertClassifier, MaskedBert
from .gemma import Gemma2, Gemma3
from .gpt2 import GPT2
from .layers.stack import logical_axes
from .llama import Llama
from .lora import add_adapters, is_trained
from .mixtral import Mixtral, Qwen3Moe
from .vit import ViT

type Params = PyTree[Array]
type Path = tuple[Any, ...]

MODELS: dict[str, Any] = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], Llama),
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "mixtral": Mixtral,
    "qwen3_moe": Qwen3Moe,
    "gpt2": GPT2,
    "bert": MaskedBert,
    "vit": ViT,
}
CLASSIFIERS: dict[str, Any] = {"bert": BertClassifier}


class Blueprint:
    """`shapes` and `axes` are those of all the weights, trained or frozen."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._graph, variables = nnx.split(jax.eval_shape(lambda: self._build(jax.random.key(0))))
        for path, variable in nnx.to_flat_state(variables):
            if not isinstance(variable, nnx.Param):
                raise InputError(
                    f"{config.family} holds a {type(variable).__name__} at {dotted(path)}, but a model may hold "
                    "only parameters. Use a norm without running statistics, and `context.keys` for randomness."
                )
        self.shapes: PyTree[jax.ShapeDtypeStruct] = nnx.to_pure_dict(variables)
        self.axes: PyTree[Axes] = nnx.to_pure_dict(variables, logical_axes)

    def initialise(self, key: Key[Array, ""]) -> Params:
        return nnx.to_pure_dict(nnx.state(self._build(key)))

    def bind(self, params: Params, frozen: Params = None) -> Any:
        return nnx.merge(self._graph, overlaid(frozen or {}, params))

    def trained(self, tree: PyTree) -> PyTree:
        return select(tree, is_trained) if self.config.lora else tree

    def _build(self, key: Key[Array, ""]) -> nnx.Module:
        config, rngs = self.config, nnx.Rngs(key)
        if isinstance(config, OwnConfig):
            model = import_class(config.family, "model.family")(config, rngs=rngs, **config.options)
        else:
            classifier = getattr(config, "labels", None) and CLASSIFIERS.get(config.family)
            model = (classifier or MODELS[config.family])(config, rngs=rngs)
        if config.lora:
            add_adapters(model, config.lora, rngs)
        return model


def flat(tree: PyTree) -> dict[Path, Any]:
    return flatten_dict(tree)


def select(tree: PyTree, wanted: Callable[[Path], bool]) -> PyTree:
    return unflatten_dict({path: leaf for path, leaf in flatten_dict(tree).items() if wanted(path)})


def overlaid(below: PyTree, above: PyTree) -> PyTree:
    return unflatten_dict(flatten_dict(below) | flatten_dict(above))


def dotted(path: Path) -> str:
    return ".".join(map(str, path))
