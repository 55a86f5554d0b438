"""A mixture of gated MLPs with top-k routing (arXiv:2401.04088)."""

import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from ...configs.families.mixtral import MixtralConfig
from ...sharding.axes import constrain, gathered
from ...sharding.experts import over_experts
from ..context import Auxiliary, Context
from ..kernels.matmul import project_groups
from .block import Stream
from .linear import normal

type Choices = Int[Array, "batch length k"]
type Gates = Float[Array, "batch length k"]


class Router(nnx.Module):
    """Every statistic is taken within a row, so that no split of the batch can change it."""

    def __init__(self, config: MixtralConfig, *, rngs: nnx.Rngs) -> None:
        self.weight = normal((config.experts, config.d_model), (None, "embed"), config.init_std, rngs)
        self.config = config

    def __call__(self, x: Stream, context: Context) -> tuple[Choices, Gates, Auxiliary]:
        """A token that goes to no expert, being padding or over capacity, chooses one past the last."""
        config, weight = self.config, gathered(self.weight[...], self.weight.axes)
        logits = jnp.einsum("ble,xe->blx", x.astype(jnp.float32), weight, precision="highest")
        logits = constrain(logits, "batch", "length", None)
        real = context.segments > 0
        choices = jnp.where(real[..., None], _largest(logits, config.experts_per_token), config.experts)
        chosen = jax.nn.one_hot(choices, config.experts)
        if config.normalise_gates:
            gates = jax.nn.softmax((chosen * logits[:, :, None]).sum(-1))
        else:
            gates = (chosen * jax.nn.softmax(logits)[:, :, None]).sum(-1)
        routed = chosen.sum(2)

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

        if config.expert_capacity and context.cache is None:
            capacity = math.ceil(
                config.expert_capacity * x.shape[1] * config.experts_per_token / config.experts
            )
            late = (chosen * routed.cumsum(1)[:, :, None]).sum(-1) > capacity
            choices = jnp.where(late, config.experts, choices)
            report["dropped"] = row_mean(late).mean(-1)
        return choices, gates, {name: value / config.layers for name, value in report.items()}


class Experts(nnx.Module):
    def __init__(self, config: MixtralConfig, *, rngs: nnx.Rngs) -> None:
        count, width, hidden = config.experts, config.d_model, config.mlp_dim
        self.router = Router(config, rngs=rngs)
        self.gate = normal((count, width, hidden), ("experts", "embed", "mlp"), config.init_std, rngs)
        self.up = normal((count, width, hidden), ("experts", "embed", "mlp"), config.init_std, rngs)
        self.down = normal((count, hidden, width), ("experts", "mlp", "embed"), config.residual_std, rngs)

    @jax.named_scope("experts")
    def __call__(self, x: Stream, context: Context) -> tuple[Stream, Auxiliary]:
        choices, gates, report = self.router(x, context)
        params = (self.gate, self.up, self.down)
        weights = [gathered(param[...].astype(x.dtype), param.axes) for param in params]
        run = functools.partial(_run_experts, context.compute.quantise)
        return over_experts(run, x, choices, gates, weights, [param.axes for param in params]), report


def _largest(logits: Float[Array, "batch length experts"], k: int) -> Choices:
    """`top_k`, which XLA would run on the whole batch on every device."""
    choices = []
    for _ in range(k):
        choices.append(logits.argmax(-1))
        logits = jnp.where(jnp.arange(logits.shape[-1]) == choices[-1][..., None], -jnp.inf, logits)
    return jnp.stack(choices, -1)


def _run_experts(
    quantise: str | None, x: Stream, choices: Choices, gates: Gates, gate: Array, up: Array, down: Array
) -> Stream:
    """Sorts the tokens by expert, so that three grouped products do all the work. Other choices add nothing."""
    experts, k, tokens = len(gate), choices.shape[-1], x.reshape(-1, x.shape[-1])
    choices = jnp.where((choices >= 0) & (choices < experts), choices, experts).ravel()
    order = jnp.argsort(choices)[: len(tokens) * min(k, experts)]
    sizes = (choices[:, None] == jnp.arange(experts)).sum(0)
    # Rows beyond the last group are never computed, forward or backward, and may hold anything.
    used = (jnp.arange(len(order)) < sizes.sum())[:, None]

    def product(rows: Array, weight: Array) -> Array:
        return checkpoint_name(
            jnp.where(used, project_groups(jnp.where(used, rows, 0), weight, sizes, quantise), 0), "product"
        )

    rows = tokens[order // k]
    outputs = product(jax.nn.silu(product(rows, gate)) * product(rows, up), down)
    weighted = outputs * gates.ravel()[order, None].astype(x.dtype)
    return jnp.zeros_like(tokens).at[order // k].add(weighted).reshape(x.shape)
