"""Matmuls of activations and weights, plain or quantised."""

import functools
import re

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ...sharding.axes import on_one_device

# The operands of a grouped matmul.
type SortedRows = Float[Array, "rows inputs"]
type Matrices = Float[Array, "groups inputs outputs"]
type Sizes = Int[Array, " groups"]

_FEW_ROWS = 64


def project(
    x: Float[Array, "batch length inputs"], weight: Float[Array, "outputs inputs"], quantise: str | None
) -> Float[Array, "batch length outputs"]:
    if weight.dtype != x.dtype:  # Its gradient is to be summed across devices in float32.
        return wide_einsum("bli,oi->blo", x, weight).astype(x.dtype)
    # With two row axes XLA's CPU back end transposes the activations to get the weight's gradient.
    # On a mesh they must stay apart, since both may be sharded.
    rows = x.reshape(-1, x.shape[-1]) if on_one_device() else x
    dimensions = (((rows.ndim - 1,), (1,)), ((), ()))
    if quantise:
        from .quantised import quantised_matmul

        return quantised_matmul(rows, weight, dimensions, quantise).reshape(*x.shape[:-1], -1)
    return jax.lax.dot_general(rows, weight, dimensions).reshape(*x.shape[:-1], -1)


def suits_weight_first(x: Float[Array, "*rows inputs"], platform: str) -> bool:
    return platform == "cpu" and on_one_device() and 1 < x.size // x.shape[-1] <= _FEW_ROWS


def weight_first(
    x: Float[Array, "*rows inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "*rows outputs"]:
    """A CPU repacks its right operand for every product, which for a few rows takes a third of the time."""
    product = jnp.einsum("oi,ri->or", weight, x.reshape(-1, x.shape[-1]), preferred_element_type=jnp.float32)
    # Or XLA would fold the transpose into the product again.
    return jax.lax.optimization_barrier(product).T.reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def wide_einsum(subscripts: str, a: Array, b: Array) -> Array:
    """In the type of `a`, with a float32 result. Left alone, its gradient would widen the backward matmuls."""
    return jnp.einsum(subscripts, a, b.astype(a.dtype), preferred_element_type=jnp.float32)


def _narrow_gradients(subscripts: str, operands: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    (left, right, result), (a, b) = re.split(",|->", subscripts), operands
    gradient = gradient.astype(a.dtype)
    return (
        jnp.einsum(f"{result},{right}->{left}", gradient, b.astype(a.dtype)),
        jnp.einsum(f"{result},{left}->{right}", gradient, a, preferred_element_type=b.dtype),
    )


wide_einsum.defvjp(lambda subscripts, *ab: (wide_einsum.fun(subscripts, *ab), ab), _narrow_gradients)
