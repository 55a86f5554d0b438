"""A model without its weights, so that they can be a plain tree of arrays everywhere else."""

from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Key, PyTree

from ..configs.model import ModelConfig
from ..sharding.axes import Axes
from .decoder import Decoder
from .gpt2 import GPT2
from .llama import Llama
from .mixtral import Mixtral

type Params = PyTree[Array]

MODELS: dict[str, Callable[..., Decoder]] = {"llama": Llama, "gpt2": GPT2, "mixtral": Mixtral}


class Blueprint:
    def __init__(self, config: ModelConfig) -> None:
        self._build = lambda key: MODELS[config.family](config, rngs=nnx.Rngs(key))
        self._graph, variables = nnx.split(jax.eval_shape(lambda: self._build(jax.random.key(0))))
        self.shapes: PyTree[jax.ShapeDtypeStruct] = nnx.to_pure_dict(variables)
        self.axes: PyTree[Axes] = nnx.to_pure_dict(variables, _logical_axes)

    def initialise(self, key: Key[Array, ""]) -> Params:
        return nnx.to_pure_dict(nnx.state(self._build(key)))

    def bind(self, params: Params) -> Decoder:
        return nnx.merge(self._graph, params)


def _logical_axes(variable: Any) -> Axes:
    # A block names the axes of one layer; the stack puts one more in front.
    stacked = variable.get_value().ndim - len(variable.axes)
    return ("layers",) * stacked + variable.axes
