"""The bytes on one device at the peak of a step. docs/planning.md has the formulas."""

from typing import NamedTuple

from ..configs.step import EXPERT_BUFFER_SLACK, chunk_logits, most_gathered_weights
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
    return chip.need("memory_gib") * GIB / chip.devices * usable_share(chip)


def usable_share(chip: Chip) -> float:
    return _USABLE_ON_TPUS if chip.torus else _USABLE


def weight_bytes(work: Work) -> float:
    """DPO without adapters keeps a copy as its reference."""
    frozen = work.parameters if work.model.lora or work.reference_passes else 0
    return 4 * (work.trained + frozen)


def optimizer_bytes(work: Work) -> float:
    name = work.config.optimizer.name
    left_to_adam = work.model.table_weights if name == "muon" and not work.model.lora else 0
    return 4 * (_MOMENTS.get(name, _MOMENTS["adamw"]) * work.trained + left_to_adam)


def memory_of(work: Work, choice: Choice) -> Memory:
    pipeline, mesh = choice.pipeline, choice.mesh
    share = (pipeline.slots / pipeline.layers if pipeline else 1) / choice.weight_shards
    optimizer = optimizer_bytes(work) * share / (mesh.data if choice.shard_optimizer else 1)
    # A stage that is gathered once is held whole along `fsdp`, and so are its gradients.
    held = share * (mesh.fsdp if pipeline and pipeline.gather_once else 1)
    stack = work.layers * work.layer_weights
    trained = min(work.trained, stack)
    copied = held > share or (work.weight_bytes == 2 and not (work.model.lora and choice.weight_shards == 1))
    cast = work.weight_bytes * stack * held if copied else 0
    # A gradient comes in the activations' type. Over microbatches or ticks, their sum is kept beside it.
    each = (work.weight_bytes / (pipeline.virtual_stages if pipeline else 1)) + (4 if choice.parts > 1 else 0)
    gradients = each * trained * held + (work.trained - trained) * share * (
        8 if choice.microbatches > 1 else 4
    )
    activations = cast + _activations(work, choice, gradients)
    if work.config.step.offload_optimizer:  # One stacked weight's at a time, once the activations have gone.
        largest = work.stream * work.model.mlp_dim * (work.model.expert_count or 1) * work.layers
        optimizer = max(optimizer * min(2 * largest / work.parameters, 1) - activations, 0)
    return Memory(weight_bytes(work) * share, gradients, optimizer, activations)


def _activations(work: Work, choice: Choice, gradients: float) -> float:
    mesh, pipeline, model = choice.mesh, choice.pipeline, work.model
    tokens = choice.tokens(work) / choice.parts
    each = tokens * work.bytes / mesh.tensor
    stream = each * work.stream
    room = EXPERT_BUFFER_SLACK if work.expert_weights and mesh.expert > 1 else 1
    hidden = room * each * work.hidden
    routed = room * mesh.tensor * stream * work.experts_per_token if work.expert_weights else 0
    attention = each * (2 * work.queries + max(work.keys_and_values, 2 * mesh.tensor * model.head_dim))
    keys = mesh.context * each * work.keys_and_values if mesh.context > 1 else 0
    matmuls = work.widenings * hidden + attention + 2 * stream
    saved = {
        "offload": 0,
        "full": stream,
        "attention": stream + each * work.queries,
        "dots": matmuls,
        "none": matmuls + routed if mesh.expert > 1 else matmuls,
    }[choice.remat]

    whole_stream = 2 * mesh.tensor * stream if mesh.tensor > 1 else 0
    # A TPU fuses the activation function into the matmuls. A GPU also holds its result, and all their gradients.
    widest = work.widenings + 1 if work.chip.torus else 3 * work.widenings
    layer = (
        widest * hidden
        + 3 * routed
        + attention
        + 4 * stream
        + whole_stream
        + keys * (1 if work.chip.torus else 2)
    )
    # The weights in use, and beside them the next layer's or their own gradient.
    gathered = 2 * choice.gathered_weights(work) * work.weight_bytes * choice.gathers
    kept = work.layers * saved
    if pipeline:
        # Every forward pass comes before the first backward one, and the head sees all rows at once.
        chunk = pipeline.depth * work.layers / pipeline.layers * saved
        kept = pipeline.ticks * (chunk + 2 * stream) + 2 * choice.parts * stream * mesh.tensor
        tokens *= choice.parts
    fresh = gradients if choice.parts == 1 else 0
    return kept + max(layer + gathered, _loss(work, choice, tokens) - fresh)


def _loss(work: Work, choice: Choice, tokens: float) -> float:
    shards = choice.mesh.tensor * choice.mesh.stage
    head, chip = work.model.outer_weights_used / shards, work.chip
    vocab = head / work.stream
    logits = 6 * min(tokens * vocab, chunk_logits("tpu" if chip.torus else "gpu", vocab))
    if choice.weight_shards > shards and head > most_gathered_weights(chip.need("memory_gib") / chip.devices):
        return logits + 8 * tokens * work.stream
    gradient_bytes = 0 if work.model.lora else 4
    return logits + (gradient_bytes + work.bytes) * head + 3 * work.bytes * tokens * work.stream
