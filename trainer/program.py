"""The compiled functions of a run, built from the config and the layout alone."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jaxtyping import PyTree

from ..configs import RunConfig
from ..models.blueprint import Params
from ..planner.search import layout_for_devices
from ..sharding.axes import rows_first
from ..sharding.layout import Layout, island_count
from .checkpoint.arrays import read_checked
from .checkpoint.record import Saved
from .compiler_options import compiler_options
from .compute import choose_compute
from .forms import Forms
from .optimizers import state_axes
from .placement import Place, live_form, place_tree, shardings, stored_form
from .recovery.compile_cache import compile_once
from .state import TrainState
from .step import Metrics, Step
from .tasks import Batch


class Program:
    """Nothing is allocated until `initialise` or a step is called, so this works for devices we don't have."""

    def __init__(self, config: RunConfig, layout: Layout) -> None:
        self.config, self.layout = config, layout
        self.jit = layout.jit
        self.compute, self.notes = choose_compute(config, layout)
        self.step = Step(config, self.compute)
        self.blueprint = self.step.blueprint
        self.places: Any = self._place_state()
        self.state: TrainState = live_form(self.places)
        self.frozen_places: Any = self.step.frozen(self._place(self.blueprint.shapes, self.blueprint.axes))
        self.frozen = live_form(self.frozen_places)
        self.batch: Batch = {
            n: layout.place(x, rows_first(x)) for n, x in self.step.task.batch_shapes().items()
        }

        state, everywhere = shardings(self.state), layout.sharding()
        self.initialise = self.jit(self._initialise, out_shardings=state)
        self.first_frozen = self.jit(
            lambda given: self.step.frozen(self.step.first_weights(given)),
            out_shardings=shardings(stored_form(self.frozen_places)),
        )
        self.eval_step = self.jit(self.step.evaluate, out_shardings=everywhere)
        self.options = compiler_options(layout.device, layout.mesh.size)
        self.train_step = self.jit(
            self._train_step,
            out_shardings=(state, everywhere),
            donate_argnums=0,
            compiler_options=self.options,
        )
        self.stored: TrainState = stored_form(self.places)
        self.forms = Forms(layout)
        self.to_stored = functools.partial(self.forms.to_stored, self.places)
        self.to_live = functools.partial(self.forms.to_live, self.places)

    @classmethod
    def on(cls, config: RunConfig, devices: Sequence[Any], at_hand: bool = True) -> "Program":
        config = layout_for_devices(config, devices[0].device_kind, len(devices), island_count(devices))
        return cls(config, Layout.of(config.mesh_on(len(devices)), devices, at_hand))

    def compile(self) -> jax.stages.Compiled:
        return self.train_step.lower(self.state, self.batch, self.frozen).compile()

    def compile_ahead(self, audit_first: bool) -> Future[jax.stages.Compiled]:
        """Compiles the step and the audit on a thread, while the caller reads or creates the weights."""
        thread = ThreadPoolExecutor(1)

        def compiling(function: Any, *args: Any) -> Future[jax.stages.Compiled]:
            return thread.submit(lambda: compile_once(function.lower(*args)))

        if audit_first:
            self.forms.compile_audit(self.stored, compiling)
        step = compiling(self.train_step, self.state, self.batch, self.frozen)
        if not audit_first:
            self.forms.compile_audit(self.stored, compiling)
        thread.shutdown(wait=False)
        return step

    def restore(self, saved: Saved) -> TrainState:
        return self.to_live(read_checked(saved.path, saved.checksums, self.stored, self.forms.audit))

    def _train_step(
        self, state: TrainState, batch: Batch, frozen: Params = None
    ) -> tuple[TrainState, Metrics]:
        return self.step.train(state, batch, frozen, self.places)

    def _initialise(self, given: Params = None) -> TrainState:
        state = self.step.state_of(self.blueprint.trained(self.step.first_weights(given)))
        return jax.tree.map(Place.to_live, self.places, state)

    def _place(self, shapes: PyTree, axes: PyTree, **options: bool) -> Any:
        return place_tree(shapes, axes, self.layout, self.compute.pipeline, **options)

    def _place_state(self) -> Any:
        shapes = jax.eval_shape(self.step.state_of, self.blueprint.trained(self.blueprint.shapes))
        step, axes, place = self.config.step, self.step.axes, self._place
        opt_axes = state_axes(shapes.opt_state, shapes.params, axes)
        return dataclasses.replace(
            place(shapes, jax.tree.map(lambda array: (None,) * array.ndim, shapes)),
            params=place(shapes.params, axes),
            opt_state=place(
                shapes.opt_state, opt_axes, zero=step.shard_optimizer, host=step.offload_optimizer
            ),
        )
