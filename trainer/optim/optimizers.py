"""Optax's optimisers, acting on stacked weights as they would layer by layer."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jaxtyping import PyTree

from ...common.plugins import is_plugin_name
from ...configs.optimizer import OptimizerConfig, WeightGroup
from ...models.sharded import ShardedModel
from ...models.trees import Params, TreePath, flat, path_names
from ...sharding.axes import Axes
from .custom import custom_optimizer
from .groups import WeightGroups

_REPEATS = ("layers", "unstaged_layers", "experts")
_TABLES = ("vocab", "positions")


def make_optimizer(
    model: ShardedModel, schedule: optax.Schedule, groups: WeightGroups
) -> optax.GradientTransformationExtraArgs:
    """Its `update` takes the step's `learning_rate`, and Optax's `value`, `grad` and `value_fn`."""
    config = model.config.optimizer
    if is_plugin_name(config.name):
        return custom_optimizer(config.name, schedule, model.trained)
    return built_in_optimizer(config, model.definition.trained(model.definition.axes), groups)


def built_in_optimizer(
    config: OptimizerConfig, axes: PyTree[Axes], groups: WeightGroups | None = None
) -> optax.GradientTransformationExtraArgs:
    usual = _label(axes, lambda each: config.weight_decay if _is_matrix(each) else 0.0)
    by_path = flat(usual)

    def decay_of(group: WeightGroup, path: TreePath) -> float:
        return by_path[path] if group.weight_decay is None else group.weight_decay

    def add_decay(updates: Params, params: Params) -> Params:
        decays = groups.each(decay_of) if groups else usual
        return jax.tree.map(lambda update, decay, weight: update + decay * weight, updates, decays, params)

    direction = optax.chain(_direction(config, axes), optax.stateless(add_decay))

    # The rate follows the run's step, so that the state needs no counter for it.
    def update(updates: Params, state: PyTree, params: Params = None, **extras: Any) -> tuple[Params, PyTree]:
        updates, state = direction.update(updates, state, params)
        return optax.tree.scale(-extras["learning_rate"], updates), state

    return optax.GradientTransformationExtraArgs(direction.init, update)


def _direction(config: OptimizerConfig, axes: PyTree[Axes]) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(*config.betas, eps=config.eps)
    match config.name:
        case "adamw":
            return adam
        case "sgd":
            return optax.trace(config.betas[0])
        case "adafactor":
            adafactor = optax.chain(optax.adafactor(), optax.scale(-1))
            return _layer_by_layer(adafactor, axes)
        case _:  # Muon.
            # 0.2 is the usual size of AdamW's updates (arXiv:2502.16982), so one rate suits both.
            muon = _layer_by_layer(optax.contrib.muon(-1, consistent_rms=0.2), axes)
            hidden = _label(axes, lambda a: "muon" if _is_matrix(a) and a[0] not in _TABLES else "adam")
            return optax.partition({"muon": muon, "adam": adam}, hidden)


def _is_matrix(axes: Axes) -> bool:
    return sum(axis not in (*_REPEATS, "taps") for axis in axes) >= 2


def _label(axes: PyTree[Axes], rule: Callable[[Axes], Any]) -> PyTree:
    return jax.tree.map(rule, axes, is_leaf=lambda node: isinstance(node, tuple))


def _layer_by_layer(inner: optax.GradientTransformation, axes: PyTree[Axes]) -> optax.GradientTransformation:
    """Runs `inner` on each weight alone, mapped over its layers and experts, as is all of its state."""

    def mapped(function: Callable[..., Any], axes: Axes) -> Callable[..., Any]:
        for _ in filter(_REPEATS.__contains__, axes):
            function = jax.vmap(function)
        return function

    def each(function: Callable[..., Any], *trees: PyTree) -> PyTree:
        def apply(axes: Axes, first: Any, *rest: Any) -> Any:
            return first if isinstance(first, optax.MaskedNode) else mapped(function, axes)(first, *rest)

        return jax.tree.map(apply, axes, *trees, is_leaf=lambda node: isinstance(node, tuple))

    def update(updates: Params, state: PyTree, params: Params = None) -> tuple[Params, PyTree]:
        pairs = each(inner.update, updates, state, params)
        return tuple(
            jax.tree.map(lambda pair, i=i: pair[i], pairs, is_leaf=lambda n: type(n) is tuple) for i in (0, 1)
        )

    return optax.GradientTransformation(lambda params: each(inner.init, params), update)


def owners(opt_state: PyTree, params: Params) -> PyTree[int]:
    """For each array of an optimiser's state, the number of the weight that it is filed under, or -1."""
    numbers = {path_names(path): i for i, (path, _) in enumerate(jax.tree.leaves_with_path(params))}

    def find(path: Any, _: Any) -> int:
        names = path_names(path)
        runs = (names[start:stop] for start in range(len(names)) for stop in range(len(names), start, -1))
        return next((numbers[run] for run in runs if run in numbers), -1)

    return jax.tree.map_with_path(find, opt_state)


def state_axes(opt_state: PyTree, shapes: PyTree, axes: PyTree[Axes]) -> PyTree[Axes]:
    """Logical axes of an optimiser's state: its weight's, as far as the shapes agree."""
    weights, structure = jax.tree.flatten(shapes)
    weight_axes = structure.flatten_up_to(axes)

    def of(array: Any, owner: int) -> Axes:
        if owner >= 0 and array.shape == weights[owner].shape:
            return weight_axes[owner]
        repeats = tuple(axis for axis in weight_axes[owner] if axis in _REPEATS) if owner >= 0 else ()
        if array.shape[: len(repeats)] != weights[owner].shape[: len(repeats)]:
            repeats = ()
        return repeats + (None,) * (array.ndim - len(repeats))

    return jax.tree.map(of, opt_state, owners(opt_state, shapes))
