"""The compiled functions of a run, built from the config and the layout alone."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from ..configs import RunConfig
from ..sharding.axes import rows_first
from ..sharding.layout import Layout
from .compiler_options import compiler_options
from .compute import choose_compute
from .optimizers import state_axes
from .placement import Place, live_form, place_tree, shardings, stored_form
from .state import TrainState
from .step import Metrics, Step
from .tasks import Batch


class Program:
    """Nothing is allocated until `initialise` or a step is called, so this works for devices we don't have."""

    def __init__(self, config: RunConfig, layout: Layout) -> None:
        self.config, self.layout = config, layout
        self.compute, self.notes = choose_compute(config, layout)
        self.step = Step(config, self.compute)
        self.blueprint = self.step.blueprint
        self.places: Any = self._place_state()
        self.state: TrainState = live_form(self.places)
        self.batch: Batch = {
            n: layout.place(x, rows_first(x)) for n, x in self.step.task.batch_shapes().items()
        }

        state, everywhere = shardings(self.state), layout.sharding()
        self.initialise = self.jit(self._initialise, out_shardings=state)
        self.eval_step = self.jit(self.step.evaluate, out_shardings=everywhere)
        self.train_step = self.jit(
            self._train_step,
            out_shardings=(state, everywhere),
            donate_argnums=0,
            compiler_options=compiler_options(layout.device, layout.mesh.size),
        )
        self._to_stored = self.jit(
            self._convert(Place.to_stored, self.places), out_shardings=shardings(stored_form(self.places))
        )

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        @functools.wraps(function)
        def on_layout(*args: Any) -> Any:
            with self.layout.tracing():
                return function(*args)

        return jax.jit(on_layout, **options)

    def compile(self) -> jax.stages.Compiled:
        return self.train_step.lower(self.state, self.batch).compile()

    def to_stored(self, state: TrainState) -> TrainState:
        return self._to_stored(state) if self._forms_differ else state

    def to_live[T](self, stored: T, places: PyTree[Place]) -> T:
        """`places` is `self.places`, or the part of it that `stored` is."""
        if not self._forms_differ:
            return stored
        return self.jit(self._convert(Place.to_live, places), out_shardings=shardings(live_form(places)))(
            stored
        )

    @property
    def _forms_differ(self) -> bool:
        return bool(self.compute.pipeline) or self.config.step.offload_optimizer

    @staticmethod
    def _convert(method: Callable[..., Any], places: PyTree[Place]) -> Callable[[PyTree], PyTree]:
        return lambda tree: jax.tree.map(method, places, tree)

    def _train_step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        return self.step.train(state, batch, self.places)

    def _initialise(self) -> TrainState:
        return jax.tree.map(Place.to_live, self.places, self.step.first_state())

    def _place_state(self) -> Any:
        shapes = jax.eval_shape(self.step.state_of, self.blueprint.shapes)
        step, axes = self.config.step, self.blueprint.axes
        place = functools.partial(place_tree, layout=self.layout, pipeline=self.compute.pipeline)
        opt_axes = state_axes(shapes.opt_state, shapes.params, axes)
        return dataclasses.replace(
            place(shapes, jax.tree.map(lambda array: (None,) * array.ndim, shapes)),
            params=place(shapes.params, axes),
            opt_state=place(
                shapes.opt_state, opt_axes, zero=step.shard_optimizer, host=step.offload_optimizer
            ),
        )
