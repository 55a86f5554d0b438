"""A model from a checkpoint or from Hugging Face, on whatever devices are here."""

import math

import jax
import jax.numpy as jnp

from ..checkpointing.frozen import read_frozen
from ..checkpointing.info import CheckpointInfo
from ..checkpointing.weights import imported, other_weights, saved_params
from ..common.errors import InputError
from ..configs.families import CustomConfig
from ..configs.schema import RunConfig
from ..models.sharded import ShardedModel
from ..models.trees import Params, overlaid
from ..sharding.layout import Layout
from ..sharding.placement import to_live
from .served import ServedModel


def model_here(config: RunConfig) -> ShardedModel:
    # Evaluation pads its batches, so a batch may grow to suit a mesh that the run never met.
    parts = config.mesh.filled(jax.device_count()).batch_shards * config.step.microbatches
    config = config.with_keys("data", batch_size=math.ceil(config.data.largest_batch / parts) * parts)
    return ShardedModel(config, Layout.of(config.mesh_on(jax.device_count()), jax.devices()))


def load_weights(
    info: CheckpointInfo | None, model: ShardedModel, reference: bool = False
) -> tuple[Params, Params]:
    """The trained weights and the frozen ones. With no checkpoint, those of `model.init_from`."""
    placements = model.frozen(reference)
    params = saved_params(info, model) if info else published(model)
    frozen = (
        read_frozen(info.folder, placements, model.layout)
        if info
        else model.definition.frozen(params, reference) | other_weights(model)
    )
    return to_live(model.trained, params, consume=not frozen), to_live(placements, frozen)


def published(model: ShardedModel) -> Params:
    found = imported(model, model.trained)
    if jax.tree.structure(found) != jax.tree.structure(model.trained):
        raise InputError(f"{model.config.model.init_from} has no head for this task. Fine-tune it first.")
    return found


def serve(info: CheckpointInfo | None, config: RunConfig) -> tuple[ServedModel, Params]:
    """With its prepared weights. Those for a chip that computes in bfloat16 are never whole in 32 bits."""
    model = model_here(config)
    is_a_source = not (
        config.model.lora or isinstance(config.model, CustomConfig) or (info and info.weights == "ema")
    )
    if model.compute.dtype != jnp.bfloat16 or not is_a_source:
        params, frozen = load_weights(info, model)
    else:
        source = f"{info.folder.path}/checkpoints/{info.step}" if info else config.model.init_from
        narrow = model.beside(config.model.model_copy(update={"init_from": source}), "bf16")
        (params, frozen), model = load_weights(None, narrow), narrow
        model.config = config
    served = ServedModel(model)
    return served, served.prepare(overlaid(frozen, params), consume=True)
