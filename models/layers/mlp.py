import functools
from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array, Float

from ...configs.model import ModelConfig
from ..context import Auxiliary, Context
from .linear import Linear

exact_gelu = functools.partial(jax.nn.gelu, approximate=False)


class MLP(nnx.Module):
    def __init__(
        self,
        config: ModelConfig,
        activation: Callable[[Array], Array],
        *,
        bias: bool,
        hidden: int | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        shape = (config.d_model, hidden or config.mlp_dim)

        def widen() -> Linear:
            return Linear(shape, ("embed", "mlp"), config.init_std, bias=bias, rngs=rngs)

        self.gate = widen() if config.gated_mlp else None
        self.up = widen()
        self.down = Linear((shape[1], shape[0]), ("mlp", "embed"), config.residual_std, bias=bias, rngs=rngs)
        self.activation = activation

    @jax.named_scope("mlp")
    def __call__(
        self, x: Float[Array, "batch length embed"], context: Context
    ) -> tuple[Float[Array, "batch length embed"], Auxiliary]:
        hidden = self.up(x, context)
        hidden = (
            self.activation(hidden) if self.gate is None else self.activation(self.gate(x, context)) * hidden
        )
        return self.down(hidden, context), {}
