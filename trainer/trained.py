"""A model from a checkpoint, on whatever devices are here."""

import math

import jax

from ..configs import RunConfig
from ..models.blueprint import Params
from ..sharding.layout import Layout
from .checkpoint.record import Saved
from .program import Program


def load_trained(saved: Saved, config: RunConfig) -> tuple[Program, Params]:
    # Evaluation pads its batches, so a batch may grow to suit a mesh that the run never met.
    parts = config.mesh.filled(jax.device_count()).batch_shards * config.step.microbatches
    config = config.with_keys("data", batch_size=math.ceil(config.data.batch_size / parts) * parts)
    program = Program(config, Layout.of(config.mesh_on(jax.device_count()), jax.devices()))
    return program, program.restore_params(saved)
