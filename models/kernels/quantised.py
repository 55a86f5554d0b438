"""Matmuls in 8 or 4 bits, through Qwix. Scales are found anew for each matmul, so there is no state."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array
from qwix import RaggedDotQtConfig, ragged_dot_qt
from qwix._src.core.dot_general_qt import DotGeneralQtConfig, dot_general_qt

# The types of the operands, and of the incoming gradient in the backward matmuls.
_TYPES = {
    "fp8": (jnp.float8_e4m3fn, jnp.float8_e5m2),
    "int8": (jnp.int8, jnp.int8),
    "fp4": (jnp.float4_e2m1fn, jnp.float8_e5m2),
}
# Four bits span too little for a whole row to share a scale.
_FP4_TILE = 16


def quantised_matmul(x: Array, weight: Array, dimensions: Any, precision: str) -> Array:
    operand, gradient = _TYPES[precision]
    tiled = precision == "fp4"
    config = DotGeneralQtConfig(
        lhs_qtype=operand,
        rhs_qtype=operand,
        tile_size=math.gcd(x.shape[-1], _FP4_TILE) if tiled else None,
        use_original_residuals=tiled,
        dlhs_grad_qtype=gradient,
        drhs_grad_qtype=gradient,
    )
    return dot_general_qt(x, weight, dimensions, config).astype(x.dtype)


def quantised_groups(x: Array, weights: Array, sizes: Array, precision: str) -> Array:
    operand, gradient = _TYPES["fp8" if precision == "fp4" else precision]  # Qwix has no tiles for groups.
    config = RaggedDotQtConfig(
        lhs_qtype=operand, rhs_qtype=operand, dlhs_grad_qtype=gradient, drhs_grad_qtype=gradient
    )
    return ragged_dot_qt(x, weights, sizes, config).astype(x.dtype)
