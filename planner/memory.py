"""The bytes on one device at the peak of a step. docs/planning.md has the formulas."""

import dataclasses
import math
from typing import NamedTuple

from ..configs.step import EXPERT_BUFFER_SLACK, chunk_logits, most_gathered_weights
from .chips import Chip
from .layouts import Choice, Work, total
from .sampling import serving
from .widths import Layer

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
    """With the average of the weights."""
    activations: float
    """With whatever else lives only during the step: gathered weights, and the loss's buffers."""
    teacher: float = 0
    sampling: float = 0
    """What it needs beyond the room that the step's gradients and activations leave."""

    def fits(self, chip: Chip) -> bool:
        return sum(self) * MARGIN <= capacity(chip)


def capacity(chip: Chip) -> float:
    return chip.need("memory_gib") * GIB / chip.devices * usable_share(chip)


def usable_share(chip: Chip) -> float:
    return _USABLE_ON_TPUS if chip.torus else _USABLE


def weight_bytes(work: Work) -> float:
    """Without adapters, a reference is a copy."""
    if not (lora := work.model.lora):
        return 4 * work.parameters * (1 + work.reference_passes)
    tables = work.parameters - work.stack_weights
    return (
        4 * work.trained + lora.bytes_per_weight * work.stack_weights + lora.bytes_per_table_weight * tables
    )


def optimizer_bytes(work: Work) -> float:
    name = work.config.optimizer.name
    left_to_adam = work.model.table_weights if name == "muon" and not work.model.lora else 0
    return 4 * (_MOMENTS.get(name, _MOMENTS["adamw"]) * work.trained + left_to_adam)


def average_bytes(work: Work) -> float:
    """Of `optimizer.ema`, which is split like the optimiser's state but never offloaded."""
    return 4 * work.trained if work.config.optimizer.ema else 0


def memory_of(work: Work, choice: Choice) -> Memory:
    pipeline, mesh, lora = choice.pipeline, choice.mesh, work.model.lora
    share = (pipeline.slots / pipeline.layers if pipeline else 1) / choice.weight_shards
    state_share = share / (mesh.data if choice.shard_optimizer else 1)
    optimizer = optimizer_bytes(work) * state_share
    # A stage that is gathered once is held whole along `fsdp`, and so are its gradients.
    held = share * (mesh.fsdp if pipeline and pipeline.gather_once else 1)
    staged = work.main if pipeline else work.stack
    stack, trained = total(staged, lambda layer: layer.weights), total(staged, lambda layer: layer.trained)
    if lora and lora.base != "f32":  # It is widened a layer at a time.
        cast = lora.bytes_per_weight * stack * held if held > share else 0
    else:
        copied = held > share or (work.weight_bytes == 2 and not (lora and choice.weight_shards == 1))
        cast = work.weight_bytes * (stack * held + (work.stack_weights - stack) * share) if copied else 0
    # A gradient comes in the activations' type. Over microbatches or ticks, their sum is kept beside it.
    each = (work.weight_bytes / (pipeline.virtual_stages if pipeline else 1)) + (4 if choice.parts > 1 else 0)
    gradients = each * trained * held + (work.trained - trained) * share * (
        8 if choice.microbatches > 1 else 4
    )
    activations = cast + _activations(work, choice, gradients)
    if work.config.step.offload_optimizer:  # One stacked weight's at a time, once the activations have gone.
        widest = total(work.main, lambda layer: layer.expert_weights or layer.dense_weights)
        largest = widest / (work.widenings + 1)
        optimizer = max(optimizer * min(2 * largest / work.parameters, 1) - activations, 0)
    optimizer += average_bytes(work) * state_share
    teacher = _teacher(work.teacher, choice, activations) if work.teacher else 0
    sampling = _sampling(work, choice, gradients + activations) if work.config.task.on_policy else 0
    return Memory(weight_bytes(work) * share, gradients, optimizer, activations, teacher, sampling)


def _teacher(teacher: Work, choice: Choice, room: float) -> float:
    """It saves nothing but its result, and its layers run in the room of the student's activations."""
    result = (
        choice.tokens(teacher) / (1 if choice.pipeline else choice.parts) * teacher.stream * teacher.bytes
    )
    working = _activations(teacher, dataclasses.replace(choice, remat="offload"), math.inf)
    # The loss lays the head out anew, by chunks.
    weights = teacher.parameters + teacher.model.outer_weights_used
    return 2 * weights / choice.weight_shards + result + max(working - room, 0)


def _sampling(work: Work, choice: Choice, room: float) -> float:
    """The served copy of a frozen base stays during the step too, unless it is the same array."""
    served, lora = serving(work, choice.mesh), work.model.lora
    if not lora:
        return max(served.weight_bytes + served.cache_bytes - room, 0)
    shared = lora.bytes_per_weight <= work.bytes and dict(served.mesh) == dict(choice.mesh)
    return (0 if shared else served.weight_bytes) + max(served.cache_bytes - room, 0)


class _Held(NamedTuple):
    """A layer's bytes on a device."""

    saved: float
    """From its forward pass to its backward one."""
    working: float
    """During the backward one."""
    gathered: float
    """Beside that, and for one layer at a time: its weights, their gradients, and the tokens sorted by expert."""


def _activations(work: Work, choice: Choice, gradients: float) -> float:
    mesh, pipeline = choice.mesh, choice.pipeline
    tokens = choice.tokens(work) / choice.parts
    main = [(n, _held_by(layer, work, choice, tokens, choice.gathers)) for layer, n in work.main.items()]
    kept, gathered = sum(n * held.saved for n, held in main), max(held.gathered for _, held in main)
    # The layers of a repeat are recomputed together: a pipeline says so, and elsewhere the compiler chooses to.
    working, period = (
        sum(n * held.working for n, held in main) / work.repeats,
        work.main.total() // work.repeats,
    )
    if pipeline:
        stream = tokens * work.bytes * work.stream / mesh.tensor
        repeat = max(kept / work.repeats - (period - 1) * stream, 0)
        if period > 1:  # With no remat between a repeat's layers, they keep every step, and their weights.
            working, gathered = 2 * working, gathered * (period + 1) / 2
        # Every forward pass comes before the first backward one, and the head sees all rows at once.
        kept = pipeline.ticks * (pipeline.depth * repeat + 2 * stream)
        kept += 2 * choice.parts * stream * mesh.tensor
        tokens *= choice.parts
    largest = working + gathered
    for layer, n in work.others.items():  # Outside a pipeline, the stages share the rows.
        held = _held_by(layer, work, choice, tokens / mesh.stage, choice.gathers or bool(pipeline))
        kept, largest = kept + n * held.saved, max(largest, held.working + held.gathered)
    kept += 2 * work.bytes * tokens * work.layer_inputs  # With their gradient.
    fresh = gradients if choice.parts == 1 else 0
    return kept + max(largest, _loss(work, choice, tokens) - fresh, _layer_table(work, choice))


def _held_by(layer: Layer, work: Work, choice: Choice, tokens: float, gathers: bool) -> _Held:
    mesh, torus = choice.mesh, work.chip.torus
    each = tokens * work.bytes / mesh.tensor
    stream = each * work.stream
    room = EXPERT_BUFFER_SLACK if mesh.expert > 1 else 1
    hidden = each * (layer.hidden + room * layer.expert_hidden)
    routed = room * mesh.tensor * stream * layer.experts_per_token
    # A shard of `tensor` has at least one whole head of keys and values.
    copies = max(mesh.tensor * (layer.mixing.key_dim + layer.mixing.value_dim) - layer.keys_and_values, 0)
    attention = each * (layer.projected + layer.mixed + copies * bool(layer.keys_and_values))
    keys = mesh.context * each * layer.keys_and_values if mesh.context > 1 else 0
    matmuls = work.widenings * hidden + attention + 2 * stream
    saved = {
        "offload": 0,
        "full": stream,
        "attention": stream + each * layer.mixed,
        "dots": matmuls,
        "none": matmuls + routed if mesh.expert > 1 else matmuls,
    }[choice.remat]

    whole_stream = 2 * mesh.tensor * stream if mesh.tensor > 1 else 0
    # A TPU fuses the activation function into the matmuls. A GPU also holds its result, and all their gradients.
    widest = work.widenings + 1 if torus else 3 * work.widenings
    # Where they are not the projections themselves, queries, keys and values are put together from those.
    assembled = each * layer.mixer_inputs if layer.mixer_inputs != layer.projected else 0
    attention += assembled + tokens * layer.state_bytes / mesh.tensor
    working = widest * hidden + attention + 4 * stream + whole_stream + keys * (1 if torus else 2)
    # The weights in use, and beside them the next layer's or their own gradient. The all-to-all's later rounds
    # have a gradient of their own.
    weights = choice.gathered_weights(layer) * work.weight_bytes * gathers
    later = layer.expert_weights * work.weight_bytes / mesh.expert / mesh.tensor if mesh.expert > 1 else 0
    return _Held(saved, working, 2 * weights + later + 3 * routed)


def _layer_table(work: Work, choice: Choice) -> float:
    """As much of it as is gathered at once, with that part's gradient."""
    shards = choice.mesh.tensor * choice.mesh.stage
    gathered = (
        min(work.layer_table / shards, _most_gathered(work.chip)) if choice.weight_shards > shards else 0
    )
    return (work.bytes if work.model.lora else 6) * gathered


def _most_gathered(chip: Chip) -> int:
    return most_gathered_weights(chip.need("memory_gib") / chip.devices)


def _loss(work: Work, choice: Choice, tokens: float) -> float:
    shards = choice.mesh.tensor * choice.mesh.stage
    head, chip = work.model.outer_weights_used / shards, work.chip
    vocab = head / work.stream
    logits = 6 * min(tokens * vocab, chunk_logits("tpu" if chip.torus else "gpu", vocab))
    if choice.weight_shards > shards and head > _most_gathered(chip):
        return logits + 8 * tokens * work.stream
    gradient_bytes = 0 if work.model.lora else 4
    return logits + (gradient_bytes + work.bytes) * head + 3 * work.bytes * tokens * work.stream
