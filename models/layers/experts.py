"""A mixture of gated MLPs with top-k routing (arXiv:2401.04088)."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from ...configs.families.mixtral import MixtralConfig
from ...sharding.axes import constrain, mesh_axes, on_one_device, shard_count, spec
from ...sharding.expert_parallel import TokenStates, over_experts
from ...sharding.routing import Routing, queue_up
from ..context import Auxiliary, ComputeOptions, Context
from ..kernels.grouped_matmul import grouped_matmul
from ..kernels.matmul import wide_einsum
from .block import Hidden
from .linear import for_matmul, normal

type Choices = Int[Array, "batch length k"]
type Gates = Float[Array, "batch length k"]


class Router(nnx.Module):
    """Every statistic is taken within a row, so that no split of the batch can change it."""

    def __init__(self, config: MixtralConfig, *, rngs: nnx.Rngs) -> None:
        self.weight = normal((config.experts, config.d_model), (None, "embed"), config.init_std, rngs)
        self.config = config

    def __call__(self, x: Hidden, context: Context) -> tuple[Choices, Gates, Auxiliary]:
        """A token that goes to no expert, being padding or over capacity, chooses one past the last."""
        config, weight = self.config, for_matmul(self.weight, x, context)
        logits = constrain(wide_einsum("ble,xe->blx", x, weight), "batch", "length", None)
        real = context.segment_ids > 0
        choices = jnp.where(real[..., None], _largest(logits, config.experts_per_token), config.experts)

        def picked(values: Float[Array, "batch length experts"]) -> Gates:
            return jnp.take_along_axis(values, choices, -1, mode="fill", fill_value=0)

        gates = jax.nn.softmax(picked(logits)) if config.normalise_gates else picked(jax.nn.softmax(logits))
        routed = (choices[..., None] == jnp.arange(config.experts)).sum(2)

        def row_mean(values: Float[Array, "batch length n"]) -> Float[Array, "batch n"]:
            return (values * real[..., None]).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1)

        load = row_mean(routed) / config.experts_per_token
        balance = config.experts * (load * row_mean(jax.nn.softmax(logits))).sum(-1)
        size = row_mean(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2)[:, 0]
        report = {
            "balance_loss": config.balance_loss * balance,
            "router_z_loss": config.router_z_loss * size,
            "expert_load": load,
        }

        if capacity := self.capacity(x.shape[1], context):
            late = picked(context.as_laid_out(context.in_order(routed).cumsum(1))) > capacity
            choices = jnp.where(late, config.experts, choices)
            report["dropped"] = row_mean(late).mean(-1)
        return choices, gates, {name: value / config.layers for name, value in report.items()}

    def capacity(self, length: int, context: Context) -> int | None:
        """How many of a row's tokens an expert takes at most."""
        config = self.config
        if not config.expert_capacity or context.kv_cache is not None:
            return None
        return math.ceil(config.expert_capacity * length * config.experts_per_token / config.experts)


class Experts(nnx.Module):
    def __init__(self, config: MixtralConfig, *, rngs: nnx.Rngs) -> None:
        count, width, hidden = config.experts, config.d_model, config.mlp_dim
        self.router = Router(config, rngs=rngs)
        self.gate = normal((count, width, hidden), ("experts", "embed", "mlp"), config.init_std, rngs)
        self.up = normal((count, width, hidden), ("experts", "embed", "mlp"), config.init_std, rngs)
        self.down = normal((count, hidden, width), ("experts", "mlp", "embed"), config.residual_std, rngs)

    @jax.named_scope("experts")
    def __call__(self, x: Hidden, context: Context) -> tuple[Hidden, Auxiliary]:
        choices, gates, report = self.router(x, context)
        params = (self.gate, self.up, self.down)
        weights = [for_matmul(param, x, context) for param in params]
        split = mesh_axes(*spec(("batch", "length"), x.shape[:2]))
        run = functools.partial(_run_experts, context.compute, choices.size / shard_count(split))
        axes, capacity = [param.axes for param in params], self.router.capacity(x.shape[1], context)
        return over_experts(run, x, choices, gates, weights, axes, capacity or x.shape[1]), report


def _largest(logits: Float[Array, "batch length experts"], k: int) -> Choices:
    def top(logits: Array) -> Choices:
        return jax.lax.top_k(logits, k)[1]

    # Left to XLA, every device would sort the whole batch.
    rows = spec(("batch", "length"), logits.shape[:2])
    sharded = top if on_one_device() else jax.shard_map(top, in_specs=rows, out_specs=rows, check_vma=False)
    return sharded(jax.lax.stop_gradient(logits))


def _run_experts(
    compute: ComputeOptions,
    load: float,
    tokens: TokenStates,
    choices: Int[Array, "tokens k"],
    gates: Float[Array, "tokens k"],
    weights: Sequence[Array],
    most: int,
) -> TokenStates:
    """Sorts the tokens by expert, so that three grouped matmuls do all the work. Other choices add nothing."""
    gate, up, down = (weight.astype(tokens.dtype) for weight in weights)
    turn, sizes = queue_up(choices, len(gate))
    routing = Routing.to((sizes.cumsum() - sizes).at[choices].get(mode="fill", fill_value=most) + turn, most)
    matmul = functools.partial(grouped_matmul, sizes=sizes, compute=compute, even_load=min(load, most))
    rows = routing.dispatch(tokens)
    gating, hidden = (checkpoint_name(matmul(rows, weight), "matmul") for weight in (gate, up))
    # With the gates applied here, no gradient needs the last matmul's result.
    hidden = jax.nn.silu(gating) * hidden * routing.dispatch_each(gates).astype(hidden.dtype)
    return routing.combine(matmul(hidden, down))
