"""The bytes on one device at the peak of a step. docs/planning.md has the formulas."""

from typing import NamedTuple

from ..configs.step import CHUNK_LOGITS, MOST_GATHERED_WEIGHTS
from .chips import Chip
from .layouts import Choice, Work

GIB = 2**30
# A layout fits only if it would still fit with so much more: the compiler's buffers are not known exactly.
MARGIN = 1.15
# A TPU's runtime keeps a little, and on other chips meshrun lets XLA take nine tenths.
_USABLE_ON_TPUS, _USABLE = 0.97, 0.9
_MOMENTS = {"adamw": 2, "muon": 1, "sgd": 1, "adafactor": 0}


class Memory(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float
    """With whatever else lives only during the step: gathered weights, and the loss's buffers."""

    def fits(self, chip: Chip) -> bool:
        return sum(self) * MARGIN <= capacity(chip)


def capacity(chip: Chip) -> float:
    return chip.need("memory_gib") * GIB / chip.devices * (_USABLE_ON_TPUS if chip.torus else _USABLE)


def weight_bytes(work: Work) -> float:
    """DPO without adapters keeps a copy as its reference."""
    frozen = work.parameters if work.model.lora or work.pairs else 0
    return 4 * (work.trained + frozen)


def optimizer_bytes(work: Work) -> float:
    name = work.config.optimizer.name
    left_to_adam = work.model.table_weights if name == "muon" and not work.model.lora else 0
    return 4 * (_MOMENTS[name] * work.trained + left_to_adam)


def memory_of(work: Work, choice: Choice) -> Memory:
    pipeline, mesh = choice.pipeline, choice.mesh
    share = (pipeline.slots / work.layers if pipeline else 1) / choice.weight_shards
    optimizer = optimizer_bytes(work) * share / (mesh.data if choice.shard_optimizer else 1)
    if work.config.step.offload_optimizer:  # One stacked weight's at a time, coming and going.
        optimizer *= min(2 * work.stream * work.model.mlp_dim * work.layers / work.parameters, 1)
    # Accumulating keeps the sum beside the gradient of the microbatch, or of the pipeline's tick.
    gradients = 4 * work.trained * share * (2 if choice.parts > 1 else 1)
    cast = 2 * work.parameters * share if work.bytes == 2 else 0
    return Memory(weight_bytes(work) * share, gradients, optimizer, cast + _activations(work, choice))


def _activations(work: Work, choice: Choice) -> float:
    mesh, pipeline, model = choice.mesh, choice.pipeline, work.model
    tokens = choice.tokens(work) / choice.parts
    each = tokens * work.bytes / mesh.tensor
    stream = each * work.stream
    # Shards along `expert` pool their tokens, and have room for all of the pool.
    pool = mesh.expert if work.expert_weights else 1
    hidden = pool * each * work.hidden
    routed = pool * mesh.tensor * stream * work.experts_per_token if work.expert_weights else 0
    attention = each * (2 * work.queries + max(work.keys_and_values, 2 * mesh.tensor * model.head_dim))
    scores = (
        0
        if work.flash
        else 2 * tokens * work.attention_products / (work.layers * model.head_dim * mesh.tensor)
    )
    keys = (mesh.context > 1) * mesh.context * each * work.keys_and_values
    # With nothing recomputed, the activation function keeps its steps, and each norm three in float32.
    steps = (work.widenings + 4) * hidden + 3 * routed + (3 + 6 * 4 / work.bytes) * stream
    saved = {
        "offload": 0,
        "full": stream,
        "dots": work.widenings * hidden + routed + attention + 2 * stream,
        "none": steps + attention + keys + scores,
    }[choice.remat]

    whole_stream = (mesh.tensor > 1) * 2 * mesh.tensor * stream
    layer = (work.widenings + 1) * hidden + 4 * routed + attention + 4 * stream + whole_stream + keys + scores
    gathered = (choice.weight_shards > mesh.stage * mesh.tensor) * choice.gathered_weights(work) * work.bytes
    kept = work.layers * saved
    if pipeline:
        # Every forward pass comes before the first backward one, and the head sees all rows at once.
        kept = (
            pipeline.ticks * (pipeline.depth * saved + 2 * stream) + 2 * choice.parts * stream * mesh.tensor
        )
        tokens *= choice.parts
    return kept + max(layer + gathered, _loss(work, choice, tokens))


def _loss(work: Work, choice: Choice, tokens: float) -> float:
    shards = choice.mesh.tensor * choice.mesh.stage
    head = work.model.outer_weights_used / shards
    logits = 8 * min(tokens * head / work.stream, CHUNK_LOGITS["tpu"])
    if head > MOST_GATHERED_WEIGHTS and choice.weight_shards > shards:
        return logits + 8 * tokens * work.stream
    return logits + (4 + work.bytes) * head + 2 * work.bytes * tokens * work.stream
