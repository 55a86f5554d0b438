"""A mixture of gated MLPs (arXiv:2401.04088)."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from ...configs.families.mixtral import MixtralConfig
from ...sharding.axes import constrain, into_residual, mesh_axes, shard_count, spec
from ...sharding.expert_parallel import TokenStates, over_experts
from ...sharding.routing import Routing, queue_up
from ..context import Auxiliary, ComputeOptions, Context
from ..kernels.grouped_matmul import grouped_matmul
from .block import Hidden
from .linear import Linear, for_matmul, normal
from .mlp import MLP
from .routers import Router

type Gating = Callable[[Array, Array], Array]


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


class Experts(nnx.Module):
    def __init__(
        self,
        config: MixtralConfig,
        router: Router | None = None,
        gating: Gating = swiglu,
        *,
        bias: bool = False,
        shared: MLP | None = None,
        shared_gate: Linear | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        """Every token meets the `shared` expert, whose share is a sigmoid of `shared_gate`, or else 1."""
        count, width, hidden = config.experts, config.d_model, config.mlp_dim
        self.router = router or Router(config, bias=bias, rngs=rngs)
        self.gate = normal((count, width, hidden), ("experts", "embed", "mlp"), config.init_std, rngs)
        self.up = normal((count, width, hidden), ("experts", "embed", "mlp"), config.init_std, rngs)
        self.down = normal((count, hidden, width), ("experts", "mlp", "embed"), config.residual_std, rngs)
        self.gating, self.biased, self.shared, self.shared_gate = gating, bias, shared, shared_gate
        if bias:
            self.gate_bias = nnx.Param(jnp.zeros((count, hidden)), axes=("experts", "mlp"))
            self.up_bias = nnx.Param(jnp.zeros((count, hidden)), axes=("experts", "mlp"))
            self.down_bias = nnx.Param(jnp.zeros((count, width)), axes=("experts", None))

    @jax.named_scope("experts")
    def __call__(
        self, x: Hidden, context: Context, routed_by: Hidden | None = None
    ) -> tuple[Hidden, Auxiliary]:
        choices, gates, report = self.router(x if routed_by is None else routed_by, context)
        params = (self.gate, self.up, self.down, *([self.gate_bias, self.up_bias] if self.biased else []))
        weights = [for_matmul(param, x, context) for param in params]
        split = mesh_axes(*spec(("batch", "length"), x.shape[:2]))
        run = functools.partial(_run_experts, self.gating, context.compute, choices.size / shard_count(split))
        axes, capacity = [param.axes for param in params], self.router.capacity(x.shape[1], context)
        y = over_experts(run, x, choices, gates, weights, axes, capacity or x.shape[1])
        if self.biased:  # Apart from the experts, or each shard of `mlp` would add it.
            biases = constrain(self.down_bias[...], None, None).astype(x.dtype)
            shares = (gates[..., None] * jax.nn.one_hot(choices, len(biases))).sum(2)
            y += into_residual(shares.astype(x.dtype) @ biases)
        if self.shared:
            share = jax.nn.sigmoid(self.shared_gate(x, context)) if self.shared_gate else 1
            y += share * self.shared(x, context)[0]
        return y, report


def _run_experts(
    gating: Gating,
    compute: ComputeOptions,
    load: float,
    tokens: TokenStates,
    choices: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    weights: Sequence[Array],
    most: int,
) -> TokenStates:
    """Sorts the tokens by expert, so that three grouped matmuls do all the work. Other choices add nothing."""
    gate, up, down, *biases = (weight.astype(tokens.dtype) for weight in weights)
    turn, sizes = queue_up(choices, len(gate))
    routing = Routing.to((sizes.cumsum() - sizes).at[choices].get(mode="fill", fill_value=most) + turn, most)
    matmul = functools.partial(grouped_matmul, sizes=sizes, compute=compute, even_load=min(load, most))
    rows = routing.dispatch(tokens)
    widened = [checkpoint_name(matmul(rows, weight), "matmul") for weight in (gate, up)]
    if biases:
        widened = [
            each + _for_each_row(bias, sizes, most) for each, bias in zip(widened, biases, strict=True)
        ]
    # With the gates applied here, no gradient needs the last matmul's result.
    hidden = gating(*widened) * routing.dispatch_each(gates).astype(tokens.dtype)
    return routing.combine(matmul(hidden, down))


def _for_each_row(bias: Float[Array, "experts mlp"], sizes: Int[Array, " experts"], rows: int) -> Array:
    """A matmul, as a gather's gradient would add in no fixed order. That of a spare row may be anything."""
    row, ends = jnp.arange(rows)[:, None], sizes.cumsum()
    inside = (ends - sizes <= row) & (row < ends)
    return jnp.where(row < ends[-1], inside.astype(bias.dtype) @ bias, 0)
