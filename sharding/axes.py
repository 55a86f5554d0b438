"""The rules from logical axes, which models name, to mesh axes. FSDP and tensor parallelism are these alone."""

import functools
import math

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array

type Axes = tuple[str | None, ...]

RULES: dict[str, tuple[str, ...]] = {
    "batch": ("data", "fsdp", "expert"),
    "length": ("context",),
    "embed": ("fsdp", "expert", "context"),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    # The embedding and the head belong to no stage, so all stages share their work.
    "vocab": ("tensor", "stage"),
    "experts": ("expert",),
    "layers": ("stage",),
    # Those outside a pipeline's group of layers. All stages share their weights, and their rows.
    "unstaged_layers": (),
    "positions": (),
    "taps": (),
    "stream_length": ("context", "tensor"),
    "stream_width": ("tensor",),
}

# The residual stream. Between matmuls `tensor` splits its length, or else its width: sequence
# parallelism (arXiv:2205.05198).
RESIDUAL: Axes = ("batch", "stream_length", "stream_width")

# Mesh axes that `spec` leaves out, because a `vmap` around the code has taken them.
ignoring = jax.make_user_context(())
# Whether such layers are running.
unstaged = jax.make_user_context(False)


def spec(axes: Axes, shape: tuple[int, ...], spread: tuple[str, ...] = ()) -> PartitionSpec:
    """The partition of an array on the current mesh. `spread` names more mesh axes to split `embed` over.

    A mesh axis serves the first dimension that asks for it and that it divides.
    """
    sizes = {
        name: size
        for name, size in jax.sharding.get_abstract_mesh().shape.items()
        if name not in ignoring.value
    }
    stage = ("stage",) if unstaged.value or "unstaged_layers" in axes else ()
    more = {"embed": spread + stage, "batch": stage}
    partition = []
    for logical, extent in zip(axes, shape, strict=True):
        taken = []
        for name in RULES[logical] + more.get(logical, ()) if logical else ():
            if sizes.get(name, 1) > 1 and extent % sizes[name] == 0:
                extent //= sizes.pop(name)
                taken.append(name)
        partition.append(tuple(taken) or None)
    return PartitionSpec(*partition)


def shard_count(*partitions: str | tuple[str, ...] | None) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in mesh_axes(*partitions))


def on_one_device() -> bool:
    return jax.sharding.get_abstract_mesh().size <= 1


def constrain(x: Array, *axes: str | None) -> Array:
    return x if on_one_device() else jax.lax.with_sharding_constraint(x, spec(axes, x.shape))


def gathered(weight: Array, axes: Axes) -> Array:
    """A weight as a matmul uses it. Left alone, the compiler may move the activations to it instead."""
    whole = tuple(None if axis == "embed" else axis for axis in axes)
    # The gradient is never wanted whole, so that its sum over the batch can be a reduce-scatter.
    return _constrain_apart(weight, forward=(axes, whole), backward=(axes,))


def into_residual(y: Array) -> Array:
    """A matmul's result. Its gradient is gathered for both backward matmuls, or each reshards in its own way."""
    return _constrain_apart(y, forward=(RESIDUAL,), backward=(RESIDUAL, ("batch", "length", None)))


def _constrain_apart(x: Array, forward: tuple[Axes, ...], backward: tuple[Axes, ...]) -> Array:
    if on_one_device():
        return x
    # Resolved now: the backward pass is traced outside `ignoring`.
    return _constrained(x, *(tuple(spec(axes, x.shape) for axes in way) for way in (forward, backward)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def _constrained(x: Array, forward: tuple[PartitionSpec, ...], _backward: tuple[PartitionSpec, ...]) -> Array:
    return functools.reduce(jax.lax.with_sharding_constraint, forward, x)


_constrained.defvjp(
    lambda *args: (_constrained.fun(*args), None),
    lambda _, backward, __, gradient: (_constrained.fun(gradient, backward, ()),),
)


@jax.custom_vjp
def with_gradient_to(twin: Array, value: Array) -> Array:
    """`value`, which `twin` equals. The gradient takes the twin's way, and the twin is never computed."""
    return value


with_gradient_to.defvjp(lambda _, value: (value, None), lambda _, gradient: (gradient, None))


def mesh_axes(*partitions: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Entries of a PartitionSpec as one tuple of names, as collectives take them."""
    return tuple(name for part in partitions if part for name in ((part,) if isinstance(part, str) else part))


def rows_first(array: Array | jax.ShapeDtypeStruct) -> Axes:
    return ("batch",) + (None,) * (array.ndim - 1)


def split_rows(x: Array, parts: int) -> Array:
    """`[batch, ...]` as `[parts, batch / parts, ...]`. Each part takes rows of every shard, so none moves."""
    return x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1)


def join_rows(x: Array) -> Array:
    return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])
