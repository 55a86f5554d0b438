"""Routers: which experts a token goes to, and with what shares."""

import math

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from ...configs.families.deepseek import BalancedExpertsConfig
from ...configs.families.mixtral import MixtralConfig
from ...sharding.axes import constrain, on_one_device, spec
from ..context import TALLY, Auxiliary, Context
from ..kernels.matmul import wide_einsum
from .block import Hidden
from .linear import for_matmul, normal
from .state import State

type Choices = Int[Array, "batch length k"]
type Gates = Float[Array, "batch length k"]
type Scores = Float[Array, "batch length experts"]


class Router(nnx.Module):
    """The top k of a softmax. Every statistic is taken within a row, so that no split of the batch can change it."""

    def __init__(self, config: MixtralConfig, *, bias: bool = False, rngs: nnx.Rngs) -> None:
        self.weight = normal((config.experts, config.d_model), (None, "embed"), config.init_std, rngs)
        self.bias = nnx.Param(jnp.zeros(config.experts), axes=(None,)) if bias else None
        self.config = config

    def __call__(self, x: Hidden, context: Context) -> tuple[Choices, Gates, Auxiliary]:
        """A token that goes to no expert, being padding or over capacity, chooses one past the last."""
        config, weight = self.config, for_matmul(self.weight, x, context)
        logits = constrain(wide_einsum("ble,xe->blx", x, weight), "batch", "length", None)
        logits = logits if self.bias is None else logits + self.bias[...]
        real = context.segment_ids > 0
        choices = jnp.where(real[..., None], self.choose(jax.lax.stop_gradient(logits)), config.experts)
        gates, routed = self.gates(logits, choices), (choices[..., None] == jnp.arange(config.experts)).sum(2)

        def row_mean(values: Float[Array, "batch length n"]) -> Float[Array, "batch n"]:
            return (values * real[..., None]).sum(1) / jnp.maximum(real.sum(1, keepdims=True), 1)

        load = row_mean(routed) / config.experts_per_token
        balance = config.experts * (load * row_mean(self.probabilities(logits))).sum(-1)
        size = row_mean(jax.nn.logsumexp(logits, -1, keepdims=True) ** 2)[:, 0]
        report = {
            "balance_loss": config.balance_loss * balance,
            "router_z_loss": config.router_z_loss * size,
            "expert_load": load,
        }

        if capacity := self.capacity(x.shape[1], context):
            late = picked(context.as_laid_out(context.in_order(routed).cumsum(1)), choices) > capacity
            choices = jnp.where(late, config.experts, choices)
            report["dropped"] = row_mean(late).mean(-1)
        means = {name: value / config.expert_layers for name, value in report.items()}
        return choices, gates, means | self.tallies(routed)

    def choose(self, logits: Scores) -> Choices:
        return _largest(logits, self.config.experts_per_token)[1]

    def probabilities(self, logits: Scores) -> Scores:
        return jax.nn.softmax(logits)

    def gates(self, logits: Scores, choices: Choices) -> Gates:
        if self.config.normalise_gates:
            return jax.nn.softmax(picked(logits, choices))
        return picked(jax.nn.softmax(logits), choices)

    def tallies(self, routed: Int[Array, "batch length experts"]) -> Auxiliary:
        return {}

    def capacity(self, length: int, context: Context) -> int | None:
        """How many of a row's tokens an expert takes at most."""
        config = self.config
        if not config.expert_capacity or context.compute.dropless:
            return None
        return math.ceil(config.expert_capacity * length * config.experts_per_token / config.experts)


class BalancingBias(State):
    tally = TALLY + "tokens"

    def after(self, value: Float[Array, "layers experts"], tally: Float[Array, "layers experts"]) -> Array:
        # In whole numbers, so that an expert with exactly its share stays as it is on any mesh.
        counts = tally.astype(jnp.int32)
        even, extra = jnp.divmod(counts.sum(-1, keepdims=True), counts.shape[-1])
        return value + self.rate * jnp.sign(2 * (even - counts) + jnp.sign(extra))


class BalancedRouter(Router):
    """The top k of sigmoids within the best groups, steered by a bias in place of a loss (arXiv:2412.19437)."""

    config: BalancedExpertsConfig

    def __init__(self, config: BalancedExpertsConfig, *, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.balancing_bias = BalancingBias(jnp.zeros(config.experts), axes=(None,), rate=config.bias_rate)

    def choose(self, logits: Scores) -> Choices:
        config, scores = self.config, jax.nn.sigmoid(logits) + self.balancing_bias.read()
        if config.groups_per_token < config.expert_groups:
            grouped = scores.reshape(*scores.shape[:2], config.expert_groups, -1)
            best_two = _largest(grouped, 2)[0].sum(-1)
            groups = _largest(best_two, config.groups_per_token)[1]
            kept = (groups[..., None] == jnp.arange(config.expert_groups)).any(2)
            scores = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)
        return super().choose(scores)

    def probabilities(self, logits: Scores) -> Scores:
        return jax.nn.softmax(jax.nn.log_sigmoid(logits))

    def gates(self, logits: Scores, choices: Choices) -> Gates:
        log_scores = jax.nn.log_sigmoid(picked(logits, choices))
        return self.config.gate_scale * (jax.nn.softmax if self.config.normalise_gates else jnp.exp)(
            log_scores
        )

    def tallies(self, routed: Int[Array, "batch length experts"]) -> Auxiliary:
        return {str(BalancingBias.tally): routed.sum(1, dtype=jnp.float32)}


def picked(values: Scores, choices: Choices) -> Gates:
    return jnp.take_along_axis(values, choices, -1, mode="fill", fill_value=0)


def _largest(scores: Float[Array, "batch length *rest"], k: int) -> tuple[Array, Array]:
    """The values and their places."""

    def top(scores: Array) -> tuple[Array, Array]:
        values, places = jax.lax.top_k(scores, k)
        return values, places

    # Left to XLA, every device would sort the whole batch.
    rows = spec(("batch", "length"), scores.shape[:2])
    return (top if on_one_device() else jax.shard_map(top, in_specs=rows, out_specs=rows, check_vma=False))(
        scores
    )
