"""The seconds that a step takes. docs/planning.md has the formulas."""

import math
from collections import Counter
from typing import NamedTuple

from ..configs.model.layers import Recurrence
from ..configs.step import EXPERT_BUFFER_SLACK
from .cluster import Cluster
from .efficiency import Efficiency
from .layouts import Choice, Work, total
from .memory import average_bytes, optimizer_bytes
from .sampling import sampling_seconds
from .widths import ChunkedRule, Layer

_FLOATS = ("f32", "bf16", "fp16")


class Timing(NamedTuple):
    compute: float
    memory: float
    communication: dict[str, float]
    """For each axis, what compute does not hide."""
    bubble: float
    stragglers: float
    teacher: float = 0
    sampling: float = 0

    @property
    def seconds(self) -> float:
        step = self.compute + self.memory + sum(self.communication.values()) + self.bubble + self.stragglers
        return step + self.teacher + self.sampling

    @property
    def bound_by(self) -> str:
        parts = self._asdict() | {"communication": sum(self.communication.values())}
        return max(parts, key=parts.__getitem__)


class Passes(NamedTuple):
    """How many times the backward pass repeats each part of a layer's forward pass."""

    projections: float
    mlp: float
    attention: float
    activations: float


def recomputed(work: Work, remat: str) -> Passes:
    if remat in ("none", "dots"):
        return Passes(0, 0, 0, 0.5 if remat == "dots" else 0)
    # No gradient needs the result of a layer's last matmul.
    return Passes(1, work.widenings / (work.widenings + 1), 0 if remat == "attention" else 1, 1)


def timing_of(
    work: Work,
    choice: Choice,
    cluster: Cluster,
    efficiency: Efficiency,
    again: Passes | None = None,
    weights_move_once: bool = False,
) -> Timing:
    """The last two are for describing other trainers."""
    weights_move_once |= bool(choice.pipeline and choice.pipeline.gather_once)
    again = again or recomputed(work, choice.remat)
    compute = _compute_seconds(work, choice, cluster, efficiency, again)
    memory = _memory_seconds(work, choice, cluster, efficiency, again)
    in_line, background = _collectives(work, choice, cluster, again, weights_move_once)

    exposed = {axis: efficiency.in_line * seconds / efficiency.links for axis, seconds in in_line.items()}
    if "expert" in exposed:  # Nothing can run until the tokens have arrived.
        exposed["expert"] /= efficiency.in_line
    busy = compute + memory + sum(exposed.values())
    if hidden := sum(background.values()) / efficiency.links:
        share = max(efficiency.in_background, 1 - busy * (1 - efficiency.in_background) / hidden)
        for axis, seconds in background.items():
            exposed[axis] = exposed.get(axis, 0) + share * seconds / efficiency.links
    working = compute + memory + sum(exposed.values())
    idle = choice.pipeline.idle if choice.pipeline else 0
    bubble = (busy if weights_move_once else working) * idle / (1 - idle)
    stragglers = working * efficiency.stragglers * math.log2(cluster.domains)
    pace = cluster.chip.pace / work.config.task.updates
    exposed = {axis: seconds / pace for axis, seconds in exposed.items() if seconds}
    teacher = (
        timing_of(work.teacher, choice, cluster, efficiency, Passes(0, 0, 0, 0)).seconds
        if work.teacher
        else 0
    )
    samples = work.config.task.on_policy and work.backward_passes
    sampling = sampling_seconds(work, choice.mesh, cluster, efficiency) / cluster.chip.pace if samples else 0
    return Timing(compute / pace, memory / pace, exposed, bubble / pace, stragglers / pace, teacher, sampling)


def _passes(work: Work) -> float:
    """A forward pass and a backward one of twice its work, without the gradients of frozen weights."""
    return 1 + (1 if work.model.lora else 2) * work.backward_passes + work.reference_passes


def _compute_seconds(
    work: Work, choice: Choice, cluster: Cluster, efficiency: Efficiency, again: Passes
) -> float:
    chip, model, passes = cluster.chip, work.model, _passes(work)
    plain = quick = chip.peak_tflops
    if work.precision == "f32":  # Matrix units that take float32 round it, and mostly run at half their rate.
        plain = quick = chip.tflops.get("f32", plain if chip.torus else plain / 2)
    elif work.precision not in _FLOATS:
        quick = chip.tflops.get(work.precision, plain) * efficiency.quantised

    def matmuls(layer: Layer) -> float:
        mlp: float = layer.dense_weights
        if experts := layer.expert_weights and model.expert_count:
            # An expert gets only its share of the rows. A matmul with a short side spends longer on filling and
            # draining its tiles, and the more so on a fast chip.
            rows = choice.tokens(work) / choice.parts * layer.experts_per_token * choice.mesh.expert / experts
            shortness = 1 / rows + 1 / work.stream + choice.mesh.tensor / layer.expert_width
            mlp += (
                layer.used_expert_weights
                * (1 + efficiency.short_sides * quick * shortness)
                / efficiency.experts
            )
        return layer.attention_weights * (passes + again.projections) + mlp * (passes + again.mlp)

    blocks = total(work.stack, matmuls)
    attention = total(work.stack, lambda layer: _mixing_multiplications(work, layer, again))
    head = (passes + work.head_again) * work.scored * model.outer_weights_used
    per_token = blocks / quick + (head + attention / efficiency.attention) / plain
    return 2 * work.tokens * per_token / (1e12 * cluster.chips * efficiency.of_matmuls(chip))


def _mixing_multiplications(work: Work, layer: Layer, again: Passes) -> float:
    if isinstance(mixing := layer.mixing, Recurrence):
        rule = ChunkedRule.of(mixing)
        # Its states are computed again even where its result was saved.
        repeated = max(again.attention * rule.forward, rule.states_alone if again.activations else 0)
        return (1 + work.reference_passes) * rule.forward + work.backward_passes * rule.backward + repeated
    side, widths = work.chip.matrix_side, (mixing.key_dim, mixing.value_dim)
    filled = sum(widths) / sum(math.ceil(width / side) * side for width in widths)
    # A fused kernel computes the scores again in the backward pass. Narrow heads waste half of its matmuls.
    passes = (1 + 2.5 * work.backward_passes + work.reference_passes + again.attention) * (1 + 1 / filled) / 2
    return passes * mixing.multiplications(work.length, work.model.causal)


def _memory_seconds(
    work: Work, choice: Choice, cluster: Cluster, efficiency: Efficiency, again: Passes
) -> float:
    chip, step, passes = cluster.chip, work.config.step, _passes(work) + again.activations

    def bytes_of(layer: Layer) -> float:
        streams = (6 + 4 * layer.experts_per_token) * work.stream
        width = (
            streams
            + layer.projected
            + layer.mixed
            + (work.widenings + 1) * (layer.hidden + layer.expert_hidden)
        )
        if isinstance(mixing := layer.mixing, Recurrence):
            return work.bytes * (width + layer.mixer_inputs) + layer.state_bytes
        scores = mixing.multiplications(work.length, work.model.causal) / (mixing.key_dim + mixing.value_dim)
        return work.bytes * width + (0 if work.flash else 4 * scores)

    logits = 4 * 3 * work.scored * work.model.outer_weights_used / work.stream
    activations = efficiency.passes * (passes * total(work.stack, bytes_of) + logits)

    own = 1 / choice.weight_shards
    used = total(work.stack, choice.gathered_weights) / choice.mesh.stage
    weights = choice.parts * (passes * work.bytes * used + 2 * 4 * work.trained * own)
    state_share = own / (choice.mesh.data if choice.shard_optimizer else 1)
    state, average = optimizer_bytes(work) * state_share, average_bytes(work) * state_share
    updated = state + average + 6 * work.trained * own
    moved = activations * work.tokens / cluster.devices + weights + 2 * updated
    inputs = work.tokens * work.layers * work.stream * work.bytes / cluster.devices
    offloaded = 2 * state if step.offload_optimizer else 0
    if choice.remat == "offload":
        offloaded += efficiency.in_background * 2 * inputs
    return chip.devices * (moved / chip.need("memory_gb_per_s") + offloaded / chip.host_gb_per_s) / 1e9


def _collectives(
    work: Work, choice: Choice, cluster: Cluster, again: Passes, once: bool
) -> tuple[dict[str, float], dict[str, float]]:
    """Seconds at the links' peak for each axis: those of activations, and those of weights and gradients."""
    mesh, spans, gather = choice.mesh, cluster.spans(choice.mesh), cluster.gather_seconds
    sweeps = 1 + work.backward_passes + work.reference_passes
    layers, passes = work.layers / mesh.stage, sweeps + again.projections
    rows = choice.tokens(work) * work.bytes
    stream, calls = rows * work.stream, layers * choice.parts

    in_line = {}
    if mesh.tensor > 1:  # Attention and the MLP each gather the stream, and scatter it again.
        in_line["tensor"] = gather(4 * passes * layers * stream, spans["tensor"], 4 * passes * calls)
    if mesh.context > 1:
        keys = rows * mesh.context * total(work.stack, lambda layer: layer.keys_and_values) / mesh.tensor
        # A recurrence trades its part of the length for a part of the heads, and back.
        recurrent = Counter({layer: n for layer, n in work.stack.items() if not layer.keys_and_values})
        traded = rows * total(recurrent, lambda layer: layer.mixer_inputs + layer.mixed) / mesh.tensor
        share = recurrent.total() / work.layers
        in_line["context"] = gather(
            passes * keys / mesh.stage, spans["context"], passes * calls * (1 - share)
        )
        in_line["context"] += cluster.all_to_all_seconds(
            passes * traded / mesh.stage, spans["context"], 2 * passes * calls * share
        )
    if mesh.expert > 1 and (copies := total(work.stack, lambda layer: layer.experts_per_token) / mesh.stage):
        routed = 2 * passes * copies * stream * EXPERT_BUFFER_SLACK
        in_line["expert"] = cluster.all_to_all_seconds(routed, spans["expert"], 2 * passes * calls)
    if pipeline := choice.pipeline:
        size = 2 * pipeline.virtual_stages * stream / mesh.tensor
        in_line["stage"] = cluster.send_seconds(size, spans["stage"], 2 * pipeline.ticks)

    times, trained = 1 if once else choice.parts, work.trained / work.parameters
    tables = (work.model.table_weights + work.layer_table) / mesh.tensor
    used = work.weight_bytes * (total(work.main, choice.gathered_weights) + tables) / mesh.stage
    sharing = spans["fsdp"].joined(spans["context"])
    sharing = sharing if work.model.expert_count else sharing.joined(spans["expert"])
    # Weights are gathered for each pass, and their gradients scattered.
    background = {"fsdp": gather((sweeps + trained) * times * used, sharing, 3 * times * layers)}
    if others := work.weight_bytes * total(work.others, choice.gathered_weights):
        # Every stage runs these, on its share of the whole batch.
        times, sharing = (1, sharing.joined(spans["stage"])) if pipeline else (times, sharing)
        background["fsdp"] += gather((sweeps + trained) * times * others, sharing, 0)
    own = work.trained / choice.weight_shards
    size = own * (2 * work.weight_bytes + 4 * choice.shard_optimizer)
    background["data"] = gather(size, spans["data"], 2 * layers)
    return in_line, background
