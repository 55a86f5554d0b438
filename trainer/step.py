"""The mathematics of a step, as pure functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Key, PyTree

from ..configs import RunConfig
from ..models.blueprint import Blueprint, Params, overlaid, select
from ..models.context import Compute
from ..models.lora import is_trained
from ..sharding.axes import constrain, rows_first, split_rows
from ..sharding.replicas import per_replica, replica_axes
from .loss_scale import LossScale
from .offload import weight_by_weight
from .optimizers import make_optimizer
from .recovery.health import Health
from .schedules import make_schedule
from .state import TrainState
from .tasks import Batch, Loss, make_task

type Metrics = dict[str, Array]

_WEIGHTS_STREAM, _DROPOUT_STREAM = range(2)


class Step:
    def __init__(self, config: RunConfig, compute: Compute) -> None:
        self.config = config
        self.blueprint = Blueprint(config.model)
        self.task = make_task(config, compute)
        self.axes = self.blueprint.trained(self.blueprint.axes)
        self.optimizer = make_optimizer(config.optimizer, self.axes)
        self.schedule = make_schedule(config.optimizer, config.run.steps)
        # A pipeline splits the batch itself.
        self._parts = 1 if compute.pipeline else config.step.microbatches
        self._scales_loss = compute.dtype == jnp.float16
        self._on_cpu = compute.platform == "cpu"

    def first_weights(self, given: Params) -> Params:
        """Random wherever none is given."""
        return overlaid(self.blueprint.initialise(self._key(_WEIGHTS_STREAM)), given or {})

    def frozen(self, weights: PyTree) -> PyTree:
        """Those that the adapters sit on, or a copy of all for the task to compare with."""
        if self.config.model.lora:
            return select(weights, lambda path: not is_trained(path))
        return weights if self.task.needs_reference else {}

    def state_of(self, params: Params) -> TrainState:
        return TrainState(
            jnp.int32(0), params, self.optimizer.init(params), Health.first(), LossScale.first()
        )

    def gradients(
        self, params: Params, batch: Batch, step: Array, scale: Any = 1.0, frozen: Params = None
    ) -> tuple[Loss, Params]:
        """The summed loss of a batch, and the gradient of its mean. `scale` applies only on the way."""
        step_key = jax.random.fold_in(self._key(_DROPOUT_STREAM), step)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(self.config.data.batch_size))

        def objective(params: Params, rows: Batch, keys: Array) -> tuple[Array, Loss]:
            loss = self.task.loss(self.blueprint.bind(params, frozen), rows, keys)
            return scale * loss.objective, loss

        def differentiate(rows: Batch, keys: Array) -> tuple[Loss, Params]:
            gradients, loss = jax.grad(objective, has_aux=True)(
                params, self._with_reference(rows, params, frozen), keys
            )
            return loss, jax.tree.map(lambda g, axes: constrain(g, *axes), gradients, self.axes)

        def accumulate(rows: tuple[Batch, Array]) -> tuple[Loss, Params]:
            return _accumulate(differentiate, self._parts, *rows)

        if self._parts > 1 and (names := replica_axes("data")):
            loss, gradients = jax.tree.map(lambda x: x.sum(0), per_replica(accumulate, names, (batch, keys)))
        else:
            loss, gradients = accumulate((batch, keys))
        return loss, optax.tree.scale(1 / (scale * _nonzero(loss.weight)), gradients)

    def train(
        self, state: TrainState, batch: Batch, frozen: Params, places: Any
    ) -> tuple[TrainState, Metrics]:
        # The objective is a sum, so the scale that suits a mean is divided by about the number of its terms.
        scale = state.loss_scale.value / self.config.data.tokens_per_step if self._scales_loss else 1.0
        loss, gradients = self.gradients(state.params, batch, state.step, scale, frozen)
        with jax.named_scope("optimizer"):
            norm = optax.tree.norm(gradients)
        rate = jnp.asarray(self.schedule(state.step), jnp.float32)

        @jax.named_scope("optimizer")
        def update(params: Params, opt_state: optax.OptState) -> tuple[Params, optax.OptState]:
            limit = self.config.optimizer.clip_norm
            clipped = optax.tree.scale(limit / jnp.maximum(norm, limit), gradients) if limit else gradients
            direction, opt_state = self.optimizer.update(clipped, opt_state, params)
            return optax.tree.add_scale(params, -rate, direction), opt_state

        sound = jnp.isfinite(norm) & jnp.isfinite(loss.total)

        def guarded(*before: Any) -> Any:
            return optax.tree.where(sound, update(*before), before)

        if self.config.step.offload_optimizer:
            params, opt_state = weight_by_weight(
                guarded, state.params, state.opt_state, places.opt_state, sound
            )
        elif self._on_cpu:
            params, opt_state = jax.lax.cond(sound, update, lambda *same: same, state.params, state.opt_state)
        else:  # A branch would make the host wait for a GPU in every step.
            params, opt_state = guarded(state.params, state.opt_state)

        sums = {"loss": loss.total, **loss.metrics}
        metrics = {name: total / _nonzero(loss.weight) for name, total in sums.items()} | {
            "grad_norm": norm,
            "lr": rate,
        }
        loss_scale = state.loss_scale
        if self._scales_loss:
            metrics["loss_scale"] = loss_scale.value
            # An overflow that a smaller scale will cure is routine, and no sign of a diverging run.
            sound, loss_scale = (
                sound | (jnp.isfinite(loss.total) & (loss_scale.value > 1)),
                loss_scale.after(~sound),
            )
        new_mixture = jnp.isin(state.step, jnp.array([start for start, _ in self.config.data.phases()]))
        step = state.step + 1
        health = state.health.forgetting(new_mixture).after(
            step, metrics["loss"], sound, self.config.recovery
        )
        return TrainState(step, params, opt_state, health, loss_scale), metrics

    def evaluate(self, params: Params, batch: Batch, frozen: Params = None) -> Loss:
        def loss(rows: Batch) -> Loss:
            model = self.blueprint.bind(params, frozen)
            return self.task.loss(model, self._with_reference(rows, params, frozen), None)

        return _accumulate(loss, self._parts, batch)

    def _with_reference(self, rows: Batch, params: Params, frozen: Params) -> Batch:
        if not self.task.needs_reference:
            return rows
        idle_adapters = optax.tree.zeros_like(params) if self.config.model.lora else {}
        return self.task.with_reference(self.blueprint.bind(idle_adapters, frozen), rows)

    def _key(self, stream: int) -> Key[Array, ""]:
        return jax.random.fold_in(jax.random.key(self.config.run.seed), stream)


def _accumulate[T](function: Callable[..., T], microbatches: int, *rows: PyTree) -> T:
    """The sum of `function` over equal parts of the rows."""
    if microbatches == 1:
        return function(*rows)
    parts = jax.tree.map(lambda x: constrain(split_rows(x, microbatches), None, *rows_first(x)), rows)
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    zeros = optax.tree.zeros_like(jax.eval_shape(function, *jax.tree.map(lambda x: x[0], parts)))
    return jax.lax.scan(lambda total, part: (optax.tree.add(total, function(*part)), None), zeros, parts)[0]


def _nonzero(weight: Array) -> Array:
    return jnp.where(weight > 0, weight, 1)
