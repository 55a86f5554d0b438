"""Attention over a mesh."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .axes import spec


def per_shard(kernel: Callable[..., Array], q: Array, k: Array, v: Array, segments: Array) -> Array:
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return kernel(q, k, v, segments)
    copies = math.lcm(k.shape[2], mesh.shape["tensor"]) // k.shape[2]
    k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
    heads = spec(("batch", None, "heads", None), q.shape)
    rows = spec(("batch", None), segments.shape)
    return jax.shard_map(kernel, in_specs=(heads, heads, heads, rows), out_specs=heads)(q, k, v, segments)
