"""For kernels that `vmap` can't batch. The pipeline's `vmap` has one item on each device, so a loop is free."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array


def unbatched(kernel: Callable[..., Array], *, bilinear: bool = False) -> Callable[..., Array]:
    """`sequential_vmap`, which by itself has no gradient. The kernel's last argument gets none.

    A `bilinear` one keeps its arguments for the backward pass. Were they passed through the loop, a remat
    policy would take gathered weights for results, and save them.
    """

    def linearised(*args: Any) -> tuple[Array, Any]:
        return jax.vjp(lambda *floats: kernel(*floats, args[-1]), *args[:-1])

    def forward(*args: Any) -> tuple[Array, Any]:
        return (sequential_vmap(kernel)(*args), args) if bilinear else sequential_vmap(linearised)(*args)

    def pull_back(kept: Any, cotangent: Array) -> tuple[Array, ...]:
        return (linearised(*kept)[1] if bilinear else kept)(cotangent)

    wrapped = jax.custom_vjp(lambda *args: sequential_vmap(kernel)(*args))
    wrapped.defvjp(forward, lambda kept, cotangent: (*sequential_vmap(pull_back)(kept, cotangent), None))
    return wrapped
