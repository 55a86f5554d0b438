"""Experts that run beside a block's MLP, with norms of their own."""

import jax
import jax.numpy as jnp
from flax import nnx

from ...configs.families.mixtral import MixtralConfig
from ..context import Auxiliary, Context
from .block import Hidden, from_residual
from .experts import Experts
from .norms import RMSNorm
from .routers import Choices, Gates, Router, Scores


class ScaledRouter(Router):
    """With a learnt factor on each expert's share."""

    def __init__(self, config: MixtralConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.expert_scale = nnx.Param(jnp.ones(config.experts), axes=(None,))

    def gates(self, logits: Scores, choices: Choices) -> Gates:
        scales = (jax.nn.one_hot(choices, self.config.experts) * self.expert_scale[...]).sum(-1)
        return super().gates(logits, choices) * scales


class ParallelExperts(Experts):
    def __init__(self, config: MixtralConfig, eps: float, *, rngs: nnx.Rngs) -> None:
        router = ScaledRouter(config, rngs=rngs)
        super().__init__(config, router, lambda gate, up: jax.nn.gelu(gate) * up, rngs=rngs)
        self.in_norm, self.router_norm, self.out_norm, self.mlp_norm = (
            RMSNorm(config.d_model, eps) for _ in range(4)
        )

    def beside(self, of_mlp: Hidden, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        """`x` is the residual stream, before any norm."""
        routed_by = from_residual(x, self.router_norm) * x.shape[-1] ** -0.5
        y, auxiliary = self(from_residual(x, self.in_norm), context, routed_by)
        return self.mlp_norm(of_mlp) + self.out_norm(y), auxiliary
