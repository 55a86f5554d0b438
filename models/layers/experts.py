"""A mixture of gated MLPs (arXiv:2401.04088)."""

import dataclasses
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
from .linear import Adapter, Linear, for_matmul, normal
from .mlp import MLP
from .routers import Router

type Gating = Callable[[Array, Array], Array]
MATRICES = ("gate", "up", "down")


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
        self.adapter: dict[str, Adapter] | None = nnx.data(None)
        """For each of the `MATRICES`, with a pair of its own for each expert."""
        if bias:
            self.gate_bias = nnx.Param(jnp.zeros((count, hidden)), axes=("experts", "mlp"))
            self.up_bias = nnx.Param(jnp.zeros((count, hidden)), axes=("experts", "mlp"))
            self.down_bias = nnx.Param(jnp.zeros((count, width)), axes=("experts", None))

    @jax.named_scope("experts")
    def __call__(
        self, x: Hidden, context: Context, routed_by: Hidden | None = None
    ) -> tuple[Hidden, Auxiliary]:
        choices, gates, report = self.router(x if routed_by is None else routed_by, context)
        adapters = [self.adapter[name] for name in MATRICES] if self.adapter else []
        params = (
            *(self.gate, self.up, self.down),
            *(half for adapter in adapters for half in (adapter.down, adapter.up)),
            *([self.gate_bias, self.up_bias] if self.biased else []),
        )
        weights = [for_matmul(param, x, context) for param in params]
        load = choices.size / shard_count(mesh_axes(*spec(("batch", "length"), x.shape[:2])))
        scales = [adapter.scale for adapter in adapters]
        run = functools.partial(_run_experts, self.gating, scales, context.compute, load)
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
    adapter_scales: Sequence[float],
    compute: ComputeOptions,
    load: float,
    tokens: TokenStates,
    choices: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    weights: Sequence[Array],
    most: int,
) -> TokenStates:
    """Sorts the tokens by expert, so that three grouped matmuls do all the work. Other choices add nothing."""
    weights = [weight.astype(tokens.dtype) for weight in weights]
    first_bias = len(MATRICES) + 2 * len(adapter_scales)
    halves, biases = weights[len(MATRICES) : first_bias], weights[first_bias:]
    turn, sizes = queue_up(choices, len(weights[0]))
    routing = Routing.to((sizes.cumsum() - sizes).at[choices].get(mode="fill", fill_value=most) + turn, most)
    matmul = functools.partial(grouped_matmul, sizes=sizes, compute=compute, even_load=min(load, most))
    unquantised = functools.partial(matmul, compute=dataclasses.replace(compute, quantise=None))

    def project(rows: Array, matrix: int) -> Array:
        y = matmul(rows, weights[matrix])
        if not adapter_scales:
            return y
        down, up = halves[2 * matrix : 2 * matrix + 2]
        return y + unquantised(adapter_scales[matrix] * unquantised(rows, down.mT), up.mT)

    rows = routing.dispatch(tokens)
    widened = [checkpoint_name(project(rows, matrix), "matmul") for matrix in (0, 1)]
    if biases:
        widened = [
            each + _for_each_row(bias, sizes, most) for each, bias in zip(widened, biases, strict=True)
        ]
    # With the gates applied here, no gradient needs the last matmul's result.
    hidden = gating(*widened) * routing.dispatch_each(gates).astype(tokens.dtype)
    return routing.combine(project(hidden, 2))


def _for_each_row(bias: Float[Array, "experts mlp"], sizes: Int[Array, " experts"], rows: int) -> Array:
    """A matmul, as a gather's gradient would add in no fixed order. That of a spare row may be anything."""
    row, ends = jnp.arange(rows)[:, None], sizes.cumsum()
    inside = (ends - sizes <= row) & (row < ends)
    return jnp.where(row < ends[-1], inside.astype(bias.dtype) @ bias, 0)
