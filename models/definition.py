"""A model without its weights, so that they can be a plain tree of arrays everywhere else."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Key, PyTree

from ..common.errors import InputError
from ..common.plugins import import_plugin
from ..configs.model import ModelConfig
from ..configs.subclasses import base_of
from ..sharding.axes import Axes
from .families import MODELS
from .families.hub_names import Names
from .layers.stack import logical_axes
from .layers.state import State
from .lora import add_adapters, is_trained
from .trees import Params, TreePath, dotted, flat, overlaid, select


class ModelDef:
    """`shapes` and `axes` are those of all the weights, trained or frozen."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config
        self._graph, variables = nnx.split(jax.eval_shape(lambda: self._build(jax.random.key(0))))
        self._variables: dict[TreePath, Any] = dict(nnx.to_flat_state(variables))
        for path, variable in self._variables.items():
            if not isinstance(variable, nnx.Param | State):
                raise InputError(
                    f"{config.family} holds a {type(variable).__name__} at {dotted(path)}, but a model may hold "
                    "only parameters and meshrun's `State`. Use a norm without running statistics, and "
                    "`context.rng_keys` for randomness."
                )
        self.shapes: PyTree[jax.ShapeDtypeStruct] = nnx.to_pure_dict(variables)
        self.axes: PyTree[Axes] = nnx.to_pure_dict(variables, logical_axes)
        self.states = {path: each for path, each in self._variables.items() if isinstance(each, State)}

    @property
    def names(self) -> Names:
        return MODELS[self.config.as_family().family].names

    def layers_of(self, path: TreePath) -> tuple[int, ...]:
        """Those that a stacked weight belongs to."""
        return getattr(self._variables[path], "of_layers", ())

    def initialise(self, key: Key[Array, ""]) -> Params:
        return nnx.to_pure_dict(nnx.state(self._build(key)))

    def bind(self, params: Params, frozen: Params = None) -> Any:
        return nnx.merge(self._graph, overlaid(frozen or {}, params))

    def trained(self, tree: PyTree) -> PyTree:
        return select(tree, is_trained) if self.config.lora else tree

    def frozen(self, tree: PyTree, as_reference: bool = False) -> PyTree:
        """Those that the adapters sit on. Without adapters: all, if a task compares with them, or none."""
        if self.config.lora:
            return select(tree, lambda path: not is_trained(path))
        return tree if as_reference else {}

    def unpadded_shape(self, path: TreePath) -> tuple[int, ...]:
        shape, axes = self._variables[path].shape, logical_axes(self._variables[path])
        return tuple(self.config.vocab if axis == "vocab" else n for n, axis in zip(shape, axes, strict=True))

    def differences_from_family(self) -> list[str]:
        """The weights that a subclass adds to its family's, lacks, or has in another shape."""
        own, family = (
            {
                (dotted(path), weight.shape)
                for path, weight in flat(each.shapes).items()
                if "adapter" not in path
            }
            for each in (self, ModelDef(self.config.as_family()))
        )
        return sorted(name for name, _ in own ^ family)

    def _build(self, key: Key[Array, ""]) -> nnx.Module:
        config, rngs = self.config, nnx.Rngs(key)
        model = _constructor(config)(config, rngs=rngs)
        if config.lora:
            add_adapters(model, config.lora, rngs)
        return model


def _constructor(config: ModelConfig) -> Callable[..., nnx.Module]:
    if config.family in MODELS:
        return MODELS[config.family]
    cls = import_plugin(config.family, "model.family")
    if (base := base_of(cls)) != config.base:
        raise InputError(
            f"{config.family} subclasses {base or 'no family'}, but model.base={config.base or 'null'}. "
            f"Set model.base={base or 'null'}."
        )
    if not base:
        return functools.partial(cls, **config.options)
    named = inspect.signature(cls.__init__).parameters  # The rest are for its methods, in `config.options`.
    return functools.partial(cls, **{key: value for key, value in config.options.items() if key in named})
