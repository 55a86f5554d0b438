"""Fills the stacks of narrow weights a layer at a time, so that none is ever whole in float32."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import optax
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Key, PyTree

from ..sharding.placement import shardings, stored_shapes
from .definition import ModelDef
from .hub.read import HubWeights
from .layers.narrow import narrowed
from .layers.stack import building_only
from .sharded import ShardedModel
from .trees import Params, TreePath, dotted, flat, select

# Each weight as a stack of one layer, or whole if it lies outside the blocks.
type Layer = dict[TreePath, Any]


class Narrowing:
    """For weights of the same layers. It needs no devices until it is called."""

    def __init__(self, model: ShardedModel, paths: Sequence[TreePath], at_random: bool = False) -> None:
        definition, self._at_random = model.definition, at_random
        self._storage, self._layers = definition.narrow, len(definition.layers_of(paths[0]))
        self.shapes = stored_shapes(under(model.placements, paths))
        self.layer_shapes = _layer_shapes(model, paths)
        self.put = model.jit(self._put, out_shardings=shardings(self.shapes), donate_argnums=0)
        self._zeros = model.jit(
            lambda: optax.tree.zeros_like(self.shapes), out_shardings=shardings(self.shapes)
        )

    def __call__(self, layer_at: Callable[[int], Layer]) -> Params:
        stacks = self._zeros()
        for place in range(self._layers or 1):
            # Or the layers would be read faster than they are narrowed, and pile up.
            stacks = jax.block_until_ready(self.put(stacks, layer_at(place), place))
        return stacks

    def _put(self, stacks: Params, layer: Layer, place: Array) -> Params:
        def key(path: TreePath) -> Key[Array, ""] | None:
            own = jax.random.key(zlib.crc32(dotted(path).encode()) >> 1)
            return jax.random.fold_in(own, place) if self._at_random else None

        held = unflatten_dict(
            {path: narrowed(x, self._storage[path], key(path)) for path, x in layer.items()}
        )
        return jax.tree.map(
            lambda stack, one: jax.lax.dynamic_update_slice_in_dim(stack, one, place, 0), stacks, held
        )


def by_stack(definition: ModelDef, paths: Iterable[TreePath]) -> list[list[TreePath]]:
    """Those outside the blocks come singly and first, while there is the most room."""
    outside, stacks = [], defaultdict(list)
    for path in paths:
        if layers := definition.layers_of(path):
            stacks[layers].append(path)
        else:
            outside.append([path])
    return [*outside, *stacks.values()]


def random_layers(model: ShardedModel, paths: Sequence[TreePath], key: Callable[[], Key[Array, ""]]) -> Any:
    def layer(place: Array) -> Layer:
        with building_only(place):
            weights = flat(model.definition.initialise(key()))
        return {path: weights[path] for path in paths}

    return model.jit(layer, out_shardings=shardings(_layer_shapes(model, paths)))


def from_files(files: HubWeights, shapes: Layer, layer: int) -> Layer:
    return {path: files.array(path, like, layer) for path, like in shapes.items()}


def at(tree: PyTree, path: TreePath) -> Any:
    """An array, the arrays that hold one weight, or None."""
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def under(tree: PyTree, roots: Collection[TreePath]) -> PyTree:
    return select(tree, lambda path: path in roots or path[:-1] in roots)


def _layer_shapes(model: ShardedModel, paths: Sequence[TreePath]) -> Layer:
    definition = model.definition
    whole = model.place(under(definition.shapes, paths), under(definition.axes, paths))
    return {
        path: like.update(shape=(1, *like.shape[1:])) if definition.layers_of(path) else like
        for path, like in flat(stored_shapes(whole)).items()
    }
