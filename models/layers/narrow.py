"""Frozen matrices in 8 or 4 bits. Each block of 64 along the last axis is scaled by its largest magnitude.

Zeros fill up a row's last block. In nf4 the high nibbles of a block's 32 bytes hold its first half, and the low
ones its second: XLA vectorises that, and not neighbours in one byte.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Key, PyTree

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


def narrowed(
    weight: Float[Array, "*rows width"], storage: Storage, key: Key[Array, ""] | None = None
) -> Held:
    """With a key it rounds at random, which keeps on average a small change to weights that lie on its levels."""
    if storage in ("f32", "bf16"):
        return weight.astype(jnp.float32 if storage == "f32" else jnp.bfloat16)
    rows, width = weight.shape[:-1], weight.shape[-1]
    filled = jnp.pad(weight.astype(jnp.float32), [(0, 0)] * len(rows) + [(0, -width % BLOCK)])
    blocks = filled.reshape(*rows, -1, BLOCK)
    scales = jnp.abs(blocks).max(-1)
    each = jnp.where(scales > 0, scales, 1)[..., None]
    share = 0.5 if key is None else jax.random.uniform(key, blocks.shape)
    if storage == "int8":
        # The compiler may divide by a reciprocal on one mesh only, so a product settles the rounding.
        low = jnp.floor(blocks / each * 127)
        codes = (low + (blocks > (low + share) / 127 * each)).astype(jnp.int8)
    else:
        above = (blocks > ((1 - share) * low + share * high) * each for low, high in itertools.pairwise(NF4))
        first, second = jnp.split(functools.reduce(jnp.add, above, jnp.uint8(0)), 2, -1)
        codes = first << 4 | second
    return {"codes": codes.reshape(*rows, -1), "scales": scales}


def widened(held: Held, width: int) -> Float[Array, "*rows width"]:
    """In float32, of a layer's weight or a stack's. `width` is that of the weight's last axis."""
    if not isinstance(held, dict):
        return held.astype(jnp.float32)
    codes, scales = held["codes"].reshape(*held["scales"].shape, 1, -1), held["scales"][..., None, None]
    if codes.dtype == jnp.int8:
        blocks = codes.astype(jnp.float32) * (scales * (1 / 127))
    else:
        blocks = _scaled_levels(codes >> jnp.array([[4], [0]], jnp.uint8), scales)
    return blocks.reshape(*blocks.shape[:-3], -1)[..., :width]


def _scaled_levels(nibbles: Array, scales: Array) -> Array:
    """A choice for each bit fuses on every chip, where a TPU would run a gather element by element."""
    # Scaled first: `scan` would hoist bare levels out of its loop, each as large as the matrix.
    values = [level * scales for level in NF4]
    for bit in (1, 2, 4, 8):
        values = [jnp.where(nibbles & bit, high, low) for low, high in itertools.batched(values, 2)]
    return values[0]
