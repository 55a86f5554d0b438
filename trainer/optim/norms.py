"""`log.norms`: the L2 norms of the trained weights, their gradients and their updates, layer by layer."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...journal.lines import LAYERS, NORMS
from ...models.sharded import ShardedModel
from ...models.trees import Params, TreePath, dotted, flat
from ...sharding.pipeline_parallel import unarrange
from ...sharding.placement import Placement


class LayerNorms:
    def __init__(self, model: ShardedModel) -> None:
        self._config, self._definition, self._placements = model.config, model.definition, flat(model.trained)
        self._depths = Counter[str]()
        for path in flat(model.definition.shapes):
            self._depths |= {self._part(path): 1 + max(model.definition.layers_of(path), default=-1)}

    def due(self, step: Any) -> Any:
        """Of a step on the host, or on the devices."""
        config = self._config
        return (step % config.log.every == 0) | (step % config.eval.every == 0) | (step == config.run.steps)

    def __call__(self, before: Params, gradients: Params, after: Params) -> dict[str, Array]:
        """The update is the change that the weights really took, with decay, clipping and rounding."""
        old, new = flat(before), flat(after)
        trees = new, flat(gradients), {path: new[path] - old[path] for path in new}
        return {
            kind + part: jnp.sqrt(squares)
            for kind, tree in zip(NORMS, trees, strict=True)
            for part, squares in self._squares(tree).items()
        }

    def _squares(self, arrays: dict[TreePath, Array]) -> dict[str, Array]:
        parts: dict[str, Array] = {}
        for path, x in arrays.items():
            if path in self._definition.states:
                continue
            part, layers = self._part(path), self._definition.layers_of(path)
            squares = by_layer(jnp.sum, jnp.square(x.astype(jnp.float32)), self._placements[path], layers)
            if layers:
                squares = jnp.zeros(self._depths[part]).at[np.array(layers)].set(squares)
            parts[part] = parts.get(part, 0) + squares
        return parts

    def _part(self, path: TreePath) -> str:
        """A stack, or else the module that holds the weight."""
        if self._definition.layers_of(path):
            return LAYERS if path[0] == "stack" else f"{path[0]}.{LAYERS}"
        return dotted(path[:-1] or path)


def by_layer(
    reduce: Callable[..., Array], live: Array, placement: Placement, layers: tuple[int, ...]
) -> Float[Array, "*layers"]:
    """In the order of `layers`, whatever a pipeline has made of it. Outside a stack, a scalar."""
    each = reduce(live, axis=tuple(range(bool(layers), live.ndim)))
    return unarrange(each, placement.pipeline) if placement.pipeline else each
