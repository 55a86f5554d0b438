"""The compiled functions of a run, built from the config and the layout alone."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import PyTree

from ..configs import RunConfig
from ..configs.paths import Path
from ..models.blueprint import Params
from ..sharding.axes import rows_first
from ..sharding.layout import Layout
from .checkpoint.arrays import restore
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
        self._forms_differ = bool(self.compute.pipeline) or config.step.offload_optimizer
        self._to_stored = self._converter(Place.to_stored, self.places, stored_form(self.places))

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

    def restore(self, path: Path) -> TrainState:
        return self._restore(path, self.places)

    def restore_params(self, path: Path) -> Params:
        return self._restore(path, {"params": self.places.params})["params"]

    def _restore(self, path: Path, places: PyTree[Place]) -> Any:
        stored = restore(path, stored_form(places))
        return (
            self._converter(Place.to_live, places, live_form(places))(stored)
            if self._forms_differ
            else stored
        )

    def _converter(self, method: Callable[..., Any], places: PyTree[Place], result: PyTree) -> Any:
        return self.jit(lambda tree: jax.tree.map(method, places, tree), out_shardings=shardings(result))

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
