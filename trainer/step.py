"""One training step, as a pure function of the state and a batch."""

import copy
import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from ..checkpointing.weights import first_frozen, imported
from ..common.plugins import is_plugin_name
from ..configs.run import DEFAULT_STEPS
from ..configs.schema import RunConfig
from ..journal.lines import NORMS, Row
from ..models.context import TALLY
from ..models.sharded import ShardedModel
from ..models.trees import Params, overlaid
from ..runtime.xla_options import compiler_options
from ..sharding.placement import Placement, live_shapes, shardings
from .loss_stats import LossStats
from .model_state import updated_state
from .objective import Objective
from .optim.average import averaged
from .optim.groups import WeightGroups
from .optim.norms import LayerNorms
from .optim.offload import Update, weight_by_weight
from .optim.optimizers import make_optimizer, state_axes
from .optim.schedules import Rates, make_schedule
from .state import LossScale, TrainState
from .tasks import Batch, Max
from .tasks.metrics import is_metric

type Metrics = dict[str, Any]  # Arrays, and what a task has wrapped in `Sum`, `Mean` or `Max`.


class TrainStep:
    """Built from the config and the layout alone. Nothing is allocated until it is asked for a state."""

    def __init__(self, model: ShardedModel) -> None:
        self.model, self.config, self.objective = model, model.config, Objective(model)
        # A step that is only compiled may have no length yet, which would change nothing but constants.
        self.schedule = make_schedule(self.config.optimizer, self.config.run.steps or DEFAULT_STEPS)
        # A user's optimiser asks for the rate with its own count, which is of updates.
        updates, self.groups = self.config.task.updates, WeightGroups(model)
        self.optimizer = make_optimizer(
            model, lambda count: self.schedule(jnp.asarray(count) // updates), self.groups
        )
        self.norms = LayerNorms(model)
        self.rates = model.jit(self._rates, out_shardings=model.layout.sharding())
        self.placements: Any = self._place_state()
        self.frozen_placements: Any = model.frozen(self.objective.task.needs_reference)
        self.state_shapes: TrainState = live_shapes(self.placements)
        self.arguments = (
            self.state_shapes,
            self.objective.batch_shapes,
            live_shapes(self.frozen_placements),
            jax.tree.map(lambda x: model.layout.place(x, (None,) * x.ndim), jax.eval_shape(self._rates, 0)),
        )
        """Abstract ones, to compile `jitted` with."""
        self.initialise = model.jit(self._initialise, out_shardings=shardings(self.state_shapes))
        self.compiler_options = compiler_options(model.layout.device, model.layout.mesh.size)
        self.jitted = model.jit(
            self.train_step,
            out_shardings=(shardings(self.state_shapes), model.layout.sharding()),
            donate_argnums=0,
            compiler_options=self.compiler_options,
        )

    def with_rates_of(self, config: RunConfig) -> Self:
        """The same traced and compiled programs, for a run that differs only in its schedule and groups' scales."""
        other = copy.copy(self)
        other.config, other.schedule = config, make_schedule(config.optimizer, config.run.steps)
        other.rates = self.model.jit(other._rates, out_shardings=self.model.layout.sharding())
        return other

    def train_step(
        self, state: TrainState, batch: Batch, frozen: Params = None, rates: Rates | None = None
    ) -> tuple[TrainState, Metrics]:
        config, rates = self.config, rates or self._rates(state.step)
        if config.task.updates == 1:
            state, (metrics, finite) = self._one_update(state, batch, frozen, rates)
        else:
            state, (metrics, finite) = jax.lax.scan(
                lambda state, _: self._one_update(state, batch, frozen, rates),
                state,
                length=config.task.updates,
            )
            metrics, finite = {name: _over_updates(each) for name, each in metrics.items()}, finite.all()
        may_jump = jnp.isin(state.step, jnp.array(config.data.jumps()))
        step = state.step + 1
        stats = state.health.forgetting(may_jump | (not self.objective.task.loss_tells_health))
        stats = stats.after(step, metrics["loss"], finite, config.recovery)
        with jax.named_scope("optimizer"):
            ema = config.optimizer.ema and averaged(state.ema, state.params, config.optimizer.ema, step)
        return dataclasses.replace(state, step=step, health=stats, ema=ema), metrics

    def _rates(self, step: Int[Array, ""]) -> Rates:
        # The last group has all the other weights.
        scales = [*(group.lr_scale for group in self.config.optimizer.groups), 1]
        return Rates(jnp.asarray(self.schedule(step), jnp.float32), jnp.array(scales, jnp.float32))

    def _one_update(
        self, state: TrainState, batch: Batch, frozen: Params, rates: Rates
    ) -> tuple[TrainState, tuple[Metrics, Array]]:
        """With its metrics, and whether all was finite."""
        config, scales_loss = self.config, self.model.compute.dtype == jnp.float16
        scale = self.objective.scale(state.loss_scale.value, batch) if scales_loss else 1.0
        loss, gradients = self.objective.gradients(state.params, batch, state.step, scale, frozen)
        with jax.named_scope("optimizer"):
            gradients = self.groups.unless_frozen(gradients, optax.tree.zeros_like(gradients))
            norm = optax.tree.norm(gradients)

        def mean_loss(params: Params) -> Array:
            return self.objective.loss(params, batch, frozen, state.step).objective / loss.divisor

        @jax.named_scope("optimizer")
        def update(params: Params, opt_state: optax.OptState) -> tuple[Params, optax.OptState]:
            limit = config.optimizer.clip_norm
            clipped = optax.tree.scale(limit / jnp.maximum(norm, limit), gradients) if limit else gradients
            extras = {"value": loss.objective / loss.divisor, "grad": gradients, "value_fn": mean_loss}
            updates, opt_state = self.optimizer.update(
                clipped, opt_state, params, learning_rate=rates.lr, **extras
            )
            return optax.apply_updates(params, self.groups.scaled(updates, rates.scales)), opt_state

        finite = jnp.isfinite(norm) & jnp.isfinite(loss.total)
        params, opt_state, norms = self._update_if(finite, update, state, gradients)
        if self.model.definition.states:
            params = overlaid(params, updated_state(self.model, state.params, loss.metrics, finite))
        params = self.groups.unless_frozen(params, state.params)

        sums = {"loss": loss.total, **loss.metrics}
        metrics = {
            name: total if is_metric(total) else total / loss.divisor
            for name, total in sums.items()
            if not name.startswith(TALLY)
        }
        metrics |= {"grad_norm": norm, "lr": rates.lr} | norms
        loss_scale = state.loss_scale
        if scales_loss:
            metrics["loss_scale"], loss_scale = loss_scale.value, loss_scale.after(overflowed=~finite)
            # An overflow that a smaller scale will cure is routine, and no sign of a diverging run.
            finite |= jnp.isfinite(loss.total) & (state.loss_scale.value > 1)
        state = dataclasses.replace(state, params=params, opt_state=opt_state, loss_scale=loss_scale)
        return state, (metrics, finite)

    def logged(self, step: int, metrics: Metrics) -> Row:
        """On the host, those of a step's metrics that stand for that step alone."""
        stale = () if self.norms.due(step) else NORMS
        own = {name: x for name, x in metrics.items() if not (is_metric(x) or name.startswith(stale))}
        return {name: value.tolist() for name, value in jax.device_get(own).items()}

    def arguments_of(self, rows: int) -> tuple[Any, ...]:
        """`arguments` are for the largest batch, and these for one of so many rows."""
        state, _, *rest = self.arguments
        return state, self.objective.shapes_of(rows), *rest

    def initial_state(self) -> TrainState:
        return self.initialise(imported(self.model, self.model.trained))

    def initial_frozen(self) -> Params:
        """In their stored form."""
        return first_frozen(self.model, self.frozen_placements, self.objective.weights_key)

    def compile(self) -> jax.stages.Compiled:
        return self.jitted.lower(*self.arguments).compile()

    def _initialise(self, given: Params = None) -> TrainState:
        state = self._state_of(self.model.definition.trained(self.objective.initial_weights(given)))
        return jax.tree.map(Placement.to_live, self.placements, state)

    def _update_if(
        self, finite: Array, update: Update, state: TrainState, gradients: Params
    ) -> tuple[Params, optax.OptState, Metrics]:
        """With `log.norms`, those too. Only at steps that are due need they be right."""
        before = state.params, state.opt_state

        def guarded(*before: Any) -> Any:
            return optax.tree.where(finite, update(*before), before)

        def measured(update: Update, params: Params, opt_state: optax.OptState) -> Any:
            new, opt_state = update(params, opt_state)
            if not self.config.log.norms:
                return new, opt_state, {}
            return new, opt_state, self.norms(params, gradients, self.groups.unless_frozen(new, params))

        if self.config.step.offload_optimizer:
            places = self.placements.opt_state
            return measured(lambda old, held: weight_by_weight(guarded, old, held, places, finite), *before)
        if self.model.compute.platform != "cpu":
            return measured(guarded, *before)  # A branch would make the host wait for a GPU in every step.
        branches: list[Any] = [functools.partial(measured, each) for each in (lambda *same: same, update)]
        if not self.config.log.norms:
            return jax.lax.cond(finite, branches[1], branches[0], *before)
        # A CPU does not fuse them into the update, so they get a branch of their own.
        unmeasured = optax.tree.zeros_like(jax.eval_shape(branches[0], *before)[2])
        branches.append(lambda *before: (*update(*before), unmeasured))
        return jax.lax.switch(finite * jnp.where(self.norms.due(state.step + 1), 1, 2), branches, *before)

    def _state_of(self, params: Params) -> TrainState:
        ema = params if self.config.optimizer.ema else None
        return TrainState(
            jnp.int32(0), params, self.optimizer.init(params), LossStats.first(), LossScale.first(), ema
        )

    def _place_state(self) -> Any:
        model, definition = self.model, self.model.definition
        axes = definition.trained(definition.axes)
        shapes = jax.eval_shape(self._state_of, definition.trained(definition.shapes))
        opt_state = model.place(
            shapes.opt_state,
            state_axes(shapes.opt_state, shapes.params, axes),
            zero=self.config.step.shard_optimizer,
            host=self.config.step.offload_optimizer,
            natural_order=is_plugin_name(self.config.optimizer.name),
        )
        replicated = model.place(shapes, jax.tree.map(lambda array: (None,) * array.ndim, shapes))
        ema = shapes.ema and model.place(shapes.ema, axes, zero=self.config.step.shard_optimizer)
        return dataclasses.replace(replicated, params=model.trained, opt_state=opt_state, ema=ema)


def _over_updates(metric: Any) -> Any:
    """All see the same batch, which a `Sum` must count once."""
    return metric.reduced(0) if isinstance(metric, Max) else jax.tree.map(lambda each: each.mean(0), metric)
