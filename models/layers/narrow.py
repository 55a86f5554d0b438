"""Frozen matrices in 8 or 4 bits. Each block of 64 along the last axis is scaled by its largest magnitude."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from ...configs.model.lora import BLOCK, Storage
from ...sharding.axes import gathered

# The values of NormalFloat4, from appendix E of arXiv:2305.14314.
NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

# One array, or `codes` and `scales`.
type Held = PyTree[Array]


class Scales(nnx.Param):
    """Never cast along with the matrices."""


class Quantised(nnx.Module):
    """Stands in for a parameter, of one layer or of a stack of them."""

    def __init__(self, param: nnx.Param, storage: Storage) -> None:
        """Only the shape of `param` counts: the arrays are bound later."""
        held = jax.eval_shape(functools.partial(narrowed, storage=storage), param.get_value())
        self.codes = nnx.Param(held["codes"], **param.get_metadata())
        self.scales = Scales(held["scales"], **param.get_metadata())
        self.axes, self.width = param.axes, param.shape[-1]

    def __getitem__(self, index: Any) -> Array:
        return widened({"codes": self.codes[...], "scales": self.scales[...]}, self.width)[index]

    def gathered(self) -> Array:
        """The codes travel, and each device widens them."""
        held = {name: gathered(getattr(self, name)[...], self.axes) for name in ("codes", "scales")}
        return widened(held, self.width)


def narrowed(weight: Float[Array, "*rows width"], storage: Storage) -> Held:
    if storage in ("f32", "bf16"):
        return weight.astype(jnp.float32 if storage == "f32" else jnp.bfloat16)
    weight = weight.astype(jnp.float32)
    scales = jnp.abs(_in_groups(weight, BLOCK)).max(-1)
    each = _for_each_weight(jnp.where(scales > 0, scales, 1), weight.shape[-1])
    if storage == "int8":
        # The compiler may divide by a reciprocal on one mesh only. The product then settles the rounding.
        low = jnp.floor(weight / each * 127)
        return {"codes": (low + (weight > (low + 0.5) / 127 * each)).astype(jnp.int8), "scales": scales}
    above = (weight > (low + high) / 2 * each for low, high in itertools.pairwise(NF4))
    pairs = _in_groups(functools.reduce(jnp.add, above, jnp.uint8(0)), 2)
    return {"codes": pairs[..., 0] << 4 | pairs[..., 1], "scales": scales}


def widened(held: Held, width: int) -> Float[Array, "*rows width"]:
    """In float32, of a layer's weight or a stack's. `width` is that of the weight's last axis."""
    if not isinstance(held, dict):
        return held.astype(jnp.float32)
    codes, scales = held["codes"], held["scales"]
    if codes.dtype == jnp.int8:
        return codes.astype(jnp.float32) * _for_each_weight(scales * (1 / 127), width)
    nibbles = (codes[..., None] >> jnp.array([4, 0], jnp.uint8)).reshape(*codes.shape[:-1], -1)[..., :width]
    # A choice for each bit fuses on every chip, where a TPU would run a gather element by element.
    values: list[Any] = [*map(jnp.float32, NF4)]
    for bit in (1, 2, 4, 8):
        values = [jnp.where(nibbles & bit, high, low) for low, high in itertools.batched(values, 2)]
    return values[0] * _for_each_weight(scales, width)


def _in_groups(x: Array, size: int) -> Array:
    filled = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return filled.reshape(*x.shape[:-1], -1, size)


def _for_each_weight(scales: Float[Array, "*rows blocks"], width: int) -> Float[Array, "*rows width"]:
    return jnp.repeat(scales, BLOCK, -1)[..., :width]
