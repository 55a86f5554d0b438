"""A user's own Optax transformation, made fit for any mesh and for checkpoints."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

from ...common.errors import InputError
from ...common.plugins import call_plugin
from ...models.trees import Params
from ...sharding.placement import Placement


def custom_optimizer(
    name: str, schedule: optax.Schedule, placements: PyTree[Placement]
) -> optax.GradientTransformationExtraArgs:
    """It sees the layers in their natural order and number, whatever a pipeline has made of them."""
    made = call_plugin(name, "optimizer.name", "the learning-rate schedule", schedule)
    if not (hasattr(made, "init") and hasattr(made, "update")):
        raise InputError(
            f"optimizer.name={name} returned a {type(made).__name__}. Return an Optax transformation, "
            "such as optax.lion(learning_rate)."
        )
    takes_extras = isinstance(made, optax.GradientTransformationExtraArgs)

    def stored(tree: Params) -> Params:
        return jax.tree.map(Placement.to_stored, placements, tree)

    def live(tree: Params) -> Params:
        return jax.tree.map(Placement.to_live, placements, tree)

    def init(params: Params) -> optax.OptState:
        return jax.tree.map(_as_numbers, made.init(params))

    def update(updates: Params, state: PyTree, params: Params = None, **extras: Any) -> tuple[Params, PyTree]:
        params, value_fn = stored(params), extras["value_fn"]
        extras = {
            "value": extras["value"],
            "grad": stored(extras["grad"]),
            "value_fn": lambda p: value_fn(live(p)),
        }
        old = jax.tree.map(_from_numbers, state, jax.eval_shape(made.init, params))
        updates, new = made.update(stored(updates), old, params, **(extras if takes_extras else {}))
        return live(updates), jax.tree.map(lambda x, like: _as_numbers(x).astype(like.dtype), new, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _as_numbers(x: Any) -> Array:
    """Checksums and Orbax take neither random keys nor booleans."""
    x = jnp.asarray(x)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(x)
    return x.astype(jnp.int32 if x.dtype == bool else x.dtype)


def _from_numbers(x: Array, like: jax.ShapeDtypeStruct) -> Array:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x)
    return x.astype(like.dtype)
