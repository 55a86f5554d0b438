"""The compiled functions of a run, built from the config and the layout alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Key, PyTree

from ..configs import RunConfig
from ..models.blueprint import Blueprint, Params
from ..sharding.axes import constrain
from ..sharding.layout import Layout
from .compute import choose_compute
from .optimizers import make_optimizer, state_axes
from .schedules import make_schedule
from .state import TrainState
from .tasks import TASKS, Batch, Loss

type Metrics = dict[str, Array]

_WEIGHTS_STREAM, _DROPOUT_STREAM = range(2)


class Program:
    """Nothing is allocated until `initialise` or a step is called, so this works for devices we don't have."""

    def __init__(self, config: RunConfig, layout: Layout) -> None:
        self.config, self.layout = config, layout
        self.compute = choose_compute(config, layout)
        self.blueprint = Blueprint(config.model)
        self.task = TASKS[config.task.name](config, self.compute)
        self.optimizer = make_optimizer(config.optimizer, self.blueprint.axes)
        self.schedule = make_schedule(config.optimizer, config.run.steps)

        shapes = jax.eval_shape(self._fresh_state, self.blueprint.shapes)
        opt_axes = state_axes(shapes.opt_state, shapes.params, self.blueprint.axes)
        self.axes: Any = TrainState(step=(), params=self.blueprint.axes, opt_state=opt_axes, skipped=())  # type: ignore
        self.state: TrainState = jax.tree.map(layout.place, shapes, self.axes)
        self.batch: Batch = {
            name: layout.place(x, _rows_first(x)) for name, x in self.task.batch_shapes().items()
        }

        state, everywhere = shardings(self.state), layout.sharding()
        self.initialise = self.jit(self._initialise, out_shardings=state)
        self.train_step = self.jit(self._train_step, out_shardings=(state, everywhere), donate_argnums=0)
        self.eval_step = self.jit(self._eval_step, out_shardings=everywhere)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        @functools.wraps(function)
        def on_layout(*args: Any) -> Any:
            with self.layout.tracing():
                return function(*args)

        return jax.jit(on_layout, **options)

    def compile(self) -> jax.stages.Compiled:
        return self.train_step.lower(self.state, self.batch).compile()

    def gradients(self, params: Params, batch: Batch, step: Array) -> tuple[Loss, Params]:
        """The summed loss of a batch, and the gradient of its mean."""
        step_key = jax.random.fold_in(self._key(_DROPOUT_STREAM), step)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(self.config.data.batch_size))

        def objective(params: Params, rows: Batch, keys: Array) -> tuple[Array, Loss]:
            loss = self.task.loss(self.blueprint.bind(params), rows, keys)
            return loss.total, loss

        def differentiate(rows: Batch, keys: Array) -> tuple[Loss, Params]:
            gradients, loss = jax.grad(objective, has_aux=True)(params, rows, keys)
            return loss, jax.lax.with_sharding_constraint(gradients, shardings(self.state.params))

        loss, gradients = _accumulate(differentiate, self.config.step.microbatches, batch, keys)
        return loss, optax.tree.scale(1 / _nonzero(loss.weight), gradients)

    def _train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        loss, gradients = self.gradients(state.params, batch, state.step)
        norm = optax.tree.norm(gradients)
        rate = jnp.asarray(self.schedule(state.step), jnp.float32)

        def update(params: Params, opt_state: optax.OptState) -> tuple[Params, optax.OptState]:
            limit = self.config.optimizer.clip_norm
            clipped = optax.tree.scale(limit / jnp.maximum(norm, limit), gradients) if limit else gradients
            direction, opt_state = self.optimizer.update(clipped, opt_state, params)
            return optax.tree.add_scale(params, -rate, direction), opt_state

        sound = jnp.isfinite(norm) & jnp.isfinite(loss.total)
        params, opt_state = jax.lax.cond(sound, update, lambda *same: same, state.params, state.opt_state)
        skipped = jnp.where(sound, 0, state.skipped + 1)
        means = {
            name: total / _nonzero(loss.weight)
            for name, total in {"loss": loss.total, **loss.metrics}.items()
        }
        return TrainState(state.step + 1, params, opt_state, skipped), means | {"grad_norm": norm, "lr": rate}

    def _eval_step(self, params: Params, batch: Batch) -> Loss:
        model = self.blueprint.bind(params)
        return _accumulate(
            lambda rows: self.task.loss(model, rows, None), self.config.step.microbatches, batch
        )

    def _initialise(self) -> TrainState:
        return self._fresh_state(self.blueprint.initialise(self._key(_WEIGHTS_STREAM)))

    def _fresh_state(self, params: Params) -> TrainState:
        return TrainState(jnp.int32(0), params, self.optimizer.init(params), skipped=jnp.int32(0))

    def _key(self, stream: int) -> Key[Array, ""]:
        return jax.random.fold_in(jax.random.key(self.config.run.seed), stream)


def shardings(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array.sharding, tree)


def _accumulate[T](function: Callable[..., T], microbatches: int, *rows: PyTree) -> T:
    """The sum of `function` over equal parts of the rows."""
    if microbatches == 1:
        return function(*rows)

    def split(x: Array) -> Array:
        # Every microbatch takes some rows of every shard, so no row changes device.
        return constrain(x.reshape(-1, microbatches, *x.shape[1:]).swapaxes(0, 1), None, *_rows_first(x))

    parts = jax.tree.map(split, rows)
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    zeros = optax.tree.zeros_like(jax.eval_shape(function, *jax.tree.map(lambda x: x[0], parts)))
    return jax.lax.scan(lambda total, part: (optax.tree.add(total, function(*part)), None), zeros, parts)[0]


def _rows_first(array: Any) -> tuple[str | None, ...]:
    return ("batch",) + (None,) * (array.ndim - 1)


def _nonzero(weight: Array) -> Array:
    return jnp.where(weight > 0, weight, 1)
