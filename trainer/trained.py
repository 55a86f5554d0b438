"""A model from a checkpoint or from Hugging Face, on whatever devices are here."""

import math

import jax

from ..configs import InputError, RunConfig
from ..models.blueprint import Params
from ..sharding.layout import Layout
from .checkpoint.frozen import read_frozen
from .checkpoint.record import Saved
from .program import Program
from .weights import imported, saved_params


def program_here(config: RunConfig) -> Program:
    # Evaluation pads its batches, so a batch may grow to suit a mesh that the run never met.
    parts = config.mesh.filled(jax.device_count()).batch_shards * config.step.microbatches
    config = config.with_keys("data", batch_size=math.ceil(config.data.batch_size / parts) * parts)
    return Program(config, Layout.of(config.mesh_on(jax.device_count()), jax.devices()))


def load_trained(saved: Saved | None, config: RunConfig) -> tuple[Program, Params, Params]:
    """The program, its parameters and its frozen weights. With no checkpoint, those of `model.init_from`."""
    program = program_here(config)
    params = saved_params(saved, program) if saved else published(program)
    frozen = read_frozen(saved.folder, program) if saved else program.step.frozen(params)
    return (
        program,
        program.forms.to_live(program.places.params, params, consume=not frozen),
        program.forms.to_live(program.frozen_places, frozen),
    )


def published(program: Program) -> Params:
    found = imported(program, program.places.params)
    if jax.tree.structure(found) != jax.tree.structure(program.stored.params):
        raise InputError(f"{program.config.model.init_from} has no head for this task. Fine-tune it first.")
    return found
