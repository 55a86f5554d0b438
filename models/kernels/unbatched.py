"""For kernels that `vmap` can't batch. The pipeline's `vmap` has one item on each device, so a loop is free."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array


def unbatched(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """`sequential_vmap`, which by itself has no gradient. The kernel's last argument gets none."""

    def forward(*args: Any) -> tuple[Array, Any]:
        return sequential_vmap(lambda *args: jax.vjp(lambda *floats: kernel(*floats, args[-1]), *args[:-1]))(
            *args
        )

    def backward(pullback: Any, cotangent: Array) -> tuple[Any, ...]:
        return *sequential_vmap(lambda pullback, cotangent: pullback(cotangent))(pullback, cotangent), None

    wrapped = jax.custom_vjp(lambda *args: sequential_vmap(kernel)(*args))
    wrapped.defvjp(forward, backward)
    return wrapped
