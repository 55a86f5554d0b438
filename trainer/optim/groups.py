"""`optimizer.groups`: which group each weight, or each layer of a stacked one, belongs to."""

from collections.abc import Callable
from fnmatch import fnmatchcase

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Float, Int, Shaped

from ...common.errors import InputError
from ...configs.optimizer import WeightGroup
from ...models.sharded import ShardedModel
from ...models.trees import Params, TreePath, dotted, flat
from ...sharding.pipeline_parallel import arrange

_MOST_NAMES = 40


class WeightGroups:
    """The first group that matches a weight has it. A last one has all the rest."""

    def __init__(self, model: ShardedModel) -> None:
        self._stated, self._placements = model.config.optimizer.groups, flat(model.trained)
        self.groups = (*self._stated, WeightGroup(match="*"))
        self._numbers = {
            path: self._numbers_of(path, model.definition.layers_of(path)) for path in self._placements
        }
        self._check(model.config.model.layers)

    def each(self, value: Callable[[WeightGroup, TreePath], float]) -> Params:
        """For each weight, its group's value, in a shape that broadcasts against it."""
        values = {path: [value(group, path) for group in self.groups] for path in self._numbers}
        return unflatten_dict(
            {path: self._spread(path, np.array(x, np.float32)) for path, x in values.items()}
        )

    def scaled(self, updates: Params, scales: Float[Array, " groups"]) -> Params:
        if not self._stated:
            return updates
        return unflatten_dict({path: x * self._spread(path, scales) for path, x in flat(updates).items()})

    def unless_frozen(self, trained: Params, frozen: Params) -> Params:
        """Of each weight, one or the other. The compiler drops all work for one that is frozen in every layer."""
        is_frozen = np.array([group.frozen for group in self.groups])

        def choose(path: TreePath, x: Array, instead: Array) -> Array:
            if (layers := is_frozen[self._numbers[path]]).all():
                return instead
            return jnp.where(self._spread(path, is_frozen), instead, x) if layers.any() else x

        others = flat(frozen)
        return unflatten_dict({path: choose(path, x, others[path]) for path, x in flat(trained).items()})

    def _spread(self, path: TreePath, values: Shaped[np.ndarray | Array, " groups"]) -> jax.typing.ArrayLike:
        numbers, placement = self._numbers[path], self._placements[path]
        if (numbers == numbers[0]).all():
            return values[numbers[0]]
        layers = jnp.asarray(values[numbers]).reshape(-1, *[1] * (placement.live.ndim - 1))
        return arrange(layers, placement.pipeline) if placement.pipeline else layers

    def _numbers_of(self, path: TreePath, layers: tuple[int, ...]) -> Int[np.ndarray, " layers"]:
        named = [(n, group) for n, group in enumerate(self.groups) if fnmatchcase(dotted(path), group.match)]
        return np.array(
            [
                next(n for n, group in named if not group.layers or layer in group.layers)
                for layer in layers or [None]
            ]
        )

    def _check(self, layers: int) -> None:
        used, names = {*np.concatenate([*self._numbers.values()])}, [*map(dotted, self._numbers)]
        for n, group in enumerate(self._stated):
            if max(group.layers, default=0) >= layers:
                raise InputError(
                    f"optimizer.groups.{n} has layer {max(group.layers)}, but the layers are 0 to {layers - 1}. "
                    "Correct it."
                )
            if n not in used:
                shown = ", ".join(names[:_MOST_NAMES]) + (", ..." if len(names) > _MOST_NAMES else "")
                raise InputError(
                    f"optimizer.groups.{n} (match: {group.match}) gets no weight. A pattern must cover a whole name, "
                    f"and the first group that matches wins. The trained weights are {shown}."
                )
        if all(self.groups[n].frozen for n in used):
            raise InputError("optimizer.groups freezes every weight. Leave some to train.")
