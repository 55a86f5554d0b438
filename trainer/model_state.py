"""Updates a model's `State` from what its layers tallied in a step."""

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Bool

from ..models.sharded import ShardedModel
from ..models.trees import Params, flat


def updated_state(
    model: ShardedModel, params: Params, metrics: dict[str, Array], finite: Bool[Array, ""]
) -> Params:
    """All of it that is not frozen, to be laid over whatever the optimiser made of it."""
    values, placements, updated = flat(params), flat(model.trained), {}
    for path, state in model.definition.states.items():
        if path not in values:
            continue
        updated[path] = values[path]
        if state.tally in metrics:
            tally = placements[path].to_live(metrics[state.tally][np.array(model.definition.layers_of(path))])
            updated[path] = jnp.where(finite, state.after(values[path], tally), values[path])
    return unflatten_dict(updated)
