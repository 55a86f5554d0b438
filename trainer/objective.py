"""A task's loss over a whole batch, and its gradient, with gradient accumulation over microbatches."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Key, PyTree

from ..checkpointing.frozen import other_model
from ..models.layers.stack import Watcher, watching_layers
from ..models.sharded import OTHERS, ShardedModel
from ..models.trees import Params, overlaid
from ..sharding.axes import constrain, rows_first, split_rows
from ..sharding.data_parallel import per_replica, replica_axes
from .tasks import Batch, Loss, make_task
from .tasks.metrics import as_scalars, combined, empty, over_first_axis
from .tasks.task import BoundModel

TEXT_BYTES = "text bytes"
_WEIGHTS_STREAM, _DROPOUT_STREAM = range(2)


class Objective:
    """All that evaluation needs, and so no optimiser."""

    def __init__(self, model: ShardedModel) -> None:
        self.model, self._config, self._definition = model, model.config, model.definition
        self.task = make_task(model.config, model.compute)
        model.others = {
            name: other_model(model, name, *each) for name, each in self.task.frozen_models().items()
        }
        self.batch_shapes: Batch = {
            name: model.layout.place(x, rows_first(x)) for name, x in self.task.batch_shapes().items()
        }
        """Of the largest batch."""
        self.eval_step = model.jit(self._eval_step, out_shardings=model.layout.sharding())
        # A pipeline splits the batch itself.
        self._microbatches = 1 if model.compute.pipeline else model.config.step.microbatches

    def shapes_of(self, rows: int) -> Batch:
        """For a batch of another size that the mesh divides."""
        return {name: x.update(shape=(rows, *x.shape[1:])) for name, x in self.batch_shapes.items()}

    def weights_key(self) -> Key[Array, ""]:
        return self._key(_WEIGHTS_STREAM)

    def initial_weights(self, given: Params) -> Params:
        """Random wherever none is given."""
        return overlaid(self._definition.initialise(self.weights_key()), given or {})

    def loss(self, params: Params, batch: Batch, frozen: Params = None, step: Array | None = None) -> Loss:
        """Given a `step`, with that step's dropout."""

        def of(rows: Batch, keys: Array | None) -> Loss:
            model = self._bind(params, frozen)
            return self._task_loss(model, self._with_frozen_models(rows, params, frozen), keys)

        return _accumulate(
            of, self._microbatches, batch, None if step is None else self._rng_keys(step, batch)
        )

    def gradients(
        self, params: Params, batch: Batch, step: Array, scale: Any = 1.0, frozen: Params = None
    ) -> tuple[Loss, Params]:
        """The summed loss of a batch, and the gradient of its mean. `scale` applies only on the way."""
        return self.watched_gradients(None, params, batch, step, scale, frozen)[:2]

    def watched_gradients(
        self, watcher: Watcher | None, params: Params, batch: Batch, step: Array, scale: Any, frozen: Params
    ) -> tuple[Loss, Params, PyTree]:
        """Also the summed gradient of the `watcher`, which is a pytree."""
        keys, axes = self._rng_keys(step, batch), self._definition.trained(self._definition.axes)

        def scaled(params: Params, watcher: Watcher | None, rows: Batch, keys: Array) -> tuple[Array, Loss]:
            with watching_layers(watcher):
                loss = self._task_loss(self._bind(params, frozen), rows, keys)
            return scale * loss.objective, loss

        def differentiate(rows: Batch, keys: Array) -> tuple[Loss, Params, PyTree]:
            rows = self._with_frozen_models(rows, params, frozen)
            (gradients, watched), loss = jax.grad(scaled, (0, 1), has_aux=True)(params, watcher, rows, keys)
            return loss, jax.tree.map(lambda g, axes: constrain(g, *axes), gradients, axes), watched

        def accumulate(rows: tuple[Batch, Array]) -> tuple[Loss, Params, PyTree]:
            return _accumulate(differentiate, self._microbatches, *rows)

        if self._microbatches > 1 and (names := replica_axes("data")):
            loss, gradients, watched = over_first_axis(per_replica(accumulate, names, (batch, keys)))
        else:
            loss, gradients, watched = accumulate((batch, keys))
        return loss, optax.tree.scale(1 / (scale * loss.divisor), gradients), watched

    def scale(self, loss_scale: Any, batch: Batch) -> Any:
        """The objective is a sum, so the scale that suits a mean is divided by about the number of its terms."""
        return loss_scale / (rows_in(batch) * self._config.data.seq_len)

    def _task_loss(self, model: Any, rows: Batch, keys: Array | None) -> Loss:
        loss = self.task.loss(model, rows, keys)
        return loss._replace(metrics=as_scalars(loss.metrics))

    def _eval_step(self, params: Params, batch: Batch, frozen: Params = None) -> Loss:
        """Also adds up the batch's `TEXT_BYTES`, if it has them: no host holds all of its rows."""
        loss = self.loss(params, {name: x for name, x in batch.items() if name != TEXT_BYTES}, frozen)
        counted = {TEXT_BYTES: batch[TEXT_BYTES].sum()} if TEXT_BYTES in batch else {}
        return loss._replace(metrics=loss.metrics | counted)

    def _bind(self, params: Params, frozen: Params) -> Any:
        return self._definition.bind(
            params, {key: each for key, each in (frozen or {}).items() if key != OTHERS}
        )

    def _with_frozen_models(self, rows: Batch, params: Params, frozen: Params) -> Batch:
        if self.task.needs_reference:
            idle_adapters = optax.tree.zeros_like(params) if self._config.model.lora else {}
            rows = self.task.with_reference(self._bind(idle_adapters, frozen), rows)
        others = {
            name: BoundModel(other.definition.bind(frozen[OTHERS][name]), other.compute)
            for name, other in self.model.others.items()
        }
        return self.task.with_models(others, rows) if others else rows

    def _rng_keys(self, step: Array, batch: Batch) -> Key[Array, " batch"]:
        step_key = jax.random.fold_in(self._key(_DROPOUT_STREAM), step)
        return jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(rows_in(batch)))

    def _key(self, stream: int) -> Key[Array, ""]:
        return jax.random.fold_in(jax.random.key(self._config.run.seed), stream)


def rows_in(batch: Batch) -> int:
    return jax.tree.leaves(batch)[0].shape[0]


def _accumulate[T](function: Callable[..., T], microbatches: int, *rows: PyTree) -> T:
    """The sum of `function` over equal parts of the rows, or of a `Max` the maximum."""
    if microbatches == 1:
        return function(*rows)
    parts = jax.tree.map(lambda x: constrain(split_rows(x, microbatches), None, *rows_first(x)), rows)
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    zeros = empty(jax.eval_shape(function, *jax.tree.map(lambda x: x[0], parts)))
    return jax.lax.scan(lambda total, part: (combined(total, function(*part)), None), zeros, parts)[0]
