"""A model without its weights, so that they can be a plain tree of arrays everywhere else."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Key, PyTree

from ..common.errors import InputError
from ..common.plugins import import_plugin
from ..configs.model import ModelConfig
from ..configs.model.lora import Storage
from ..configs.subclasses import base_of
from ..sharding.axes import Axes
from .families import MODELS
from .families.hub_names import Names
from .layers.experts import MATRICES, Experts
from .layers.linear import Embedding, Linear
from .layers.narrow import Quantised
from .layers.stack import logical_axes
from .layers.state import State
from .lora import add_adapters, is_trained
from .trees import Params, TreePath, dotted, flat, overlaid, select


class ModelDef:
    """`shapes` and `axes` are those of all the weights, trained or frozen, in float32.

    `held_shapes` and `held_axes` are those of the arrays that hold them, which `bind` takes.
    """

    def __init__(self, config: ModelConfig, storage: Storage = "f32") -> None:
        """`storage` is for a model that is frozen as a whole. Adapters state that of their base."""
        self.config = config
        self.storage: Storage = config.lora.base if config.lora else storage
        model = jax.eval_shape(lambda: self._build(jax.random.key(0)))
        variables = nnx.state(model)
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
        self.narrow: dict[TreePath, Storage] = {} if self.storage == "f32" else _narrow(model, self.storage)
        """The weights that are not held in float32."""
        self._graph, held = nnx.split(model)
        self.held_shapes: PyTree[jax.ShapeDtypeStruct] = nnx.to_pure_dict(held)
        self.held_axes: PyTree[Axes] = nnx.to_pure_dict(held, logical_axes)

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
            add_adapters(
                model, config.lora, self.names if config.as_family().family in MODELS else None, rngs
            )
        return model


def _narrow(model: nnx.Module, storage: Storage) -> dict[TreePath, Storage]:
    """Replaces the matrices of an abstract model. Routers and all vectors stay exact.

    Tables stop at 16 bits: the loss wants its head whole, and every logit would feel the rounding.
    """
    found: dict[TreePath, Storage] = {}
    for path, module in [*nnx.iter_modules(model)]:
        if not isinstance(module, Linear | Embedding | Experts):
            continue
        kind = "bf16" if isinstance(module, Embedding) else storage
        names = MATRICES if isinstance(module, Experts) else ("weight",)
        for name in (name for name in names if not is_trained((*path, name))):
            param, found[*path, name] = getattr(module, name), kind
            halved = nnx.Param(jax.ShapeDtypeStruct(param.shape, jnp.bfloat16), **param.get_metadata())
            delattr(module, name)
            setattr(module, name, halved if kind == "bf16" else Quantised(param, kind))
    return found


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
