"""The rules from logical axes, which models name, to mesh axes."""

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

type Axes = tuple[str | None, ...]

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "length": (),
    # The length of the residual stream. Between matrix products `tensor` has no width to split.
    "stream": ("tensor",),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    "positions": (),
    "layers": (),
}


def spec(axes: Axes, shape: tuple[int, ...]) -> PartitionSpec:
    """The partition of an array on the current mesh. A mesh axis that doesn't divide it is left out."""
    sizes = dict(jax.sharding.get_abstract_mesh().shape)
    partition = []
    for logical, extent in zip(axes, shape, strict=True):
        taken = []
        for name in RULES[logical] if logical else ():
            if sizes.get(name, 1) > 1 and extent % sizes[name] == 0:
                extent //= sizes.pop(name)
                taken.append(name)
        partition.append(tuple(taken) or None)
    return PartitionSpec(*partition)


def on_one_device() -> bool:
    return jax.sharding.get_abstract_mesh().size <= 1


def constrain(x: Array, *axes: str | None) -> Array:
    return x if on_one_device() else jax.lax.with_sharding_constraint(x, spec(axes, x.shape))


def gathered(weight: Array, axes: Axes) -> Array:
    """A weight as a product uses it. Left alone, the compiler may move the activations to it instead."""
    return constrain(weight, *(None if axis == "embed" else axis for axis in axes))


def mesh_axes(*partitions: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Entries of a PartitionSpec as one tuple of names, as collectives take them."""
    return tuple(name for part in partitions if part for name in ((part,) if isinstance(part, str) else part))
