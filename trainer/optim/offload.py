"""An update whose optimiser state lives in host memory."""

from collections.abc import Callable

import jax
import optax
from jaxtyping import PyTree

from ...models.trees import Params
from ...sharding.placement import Placement
from .optimizers import owners

type Update = Callable[[Params, optax.OptState], tuple[Params, optax.OptState]]


def weight_by_weight(
    update: Update, params: Params, opt_state: PyTree, placements: PyTree[Placement], after: PyTree
) -> PyTree:
    """Fetches one weight's state once `after`, or the weight before, is done. Unchained, XLA fetches it all at once.

    Each turn traces the whole update, and the compiler drops all but that weight's part.
    """
    weights, weight_tree = jax.tree.flatten(params)
    old, state_tree = jax.tree.flatten(opt_state)
    owner, where, new = jax.tree.leaves(owners(opt_state, params)), jax.tree.leaves(placements), list(old)
    for weight in range(len(weights)):
        # Counters belong to no weight, and go with the first.
        mine = [i for i in range(len(old)) if max(owner[i], 0) == weight]
        held, _ = jax.lax.optimization_barrier(({i: old[i] for i in mine}, after))
        fetched = [place.on_device(held.get(i, old[i])) for i, place in enumerate(where)]
        new_weights, new_state = map(jax.tree.leaves, update(params, state_tree.unflatten(fetched)))
        for i in mine:
            new[i] = jax.device_put(new_state[i], where[i].live.sharding)
        weights[weight] = new_weights[weight]
        after = weights[weight], [new[i] for i in mine]
    return weight_tree.unflatten(weights), state_tree.unflatten(new)
