"""The memory and the time in which a run samples its own batch, laid out as `inference/served.py` does it.

Every completion is taken to reach `task.max_tokens`, after a prompt that fills the rest of its row.
"""

import math
from typing import NamedTuple

from ..configs.mesh import MeshConfig
from ..configs.model.layers import Heads, Recurrence
from .cluster import Cluster
from .counts import forward_flops
from .efficiency import Efficiency
from .layouts import Work, total

# Of a device's memory: for weights that are held whole, and for the KV cache. A training run may hold the rest.
WEIGHTS_SHARE, CACHE_SHARE = 1 / 4, 1 / 4
_MOST_ROWS = 256


class Serving(NamedTuple):
    """On a device."""

    mesh: MeshConfig
    weight_bytes: float
    cache_bytes: float
    rows: int
    """That are decoded together."""
    rounds: int


def serving(work: Work, trained_on: MeshConfig) -> Serving:
    room, lora = work.chip.need("memory_gib") * 2**30 / work.chip.devices, work.model.lora
    each = min(work.bytes, lora.bytes_per_weight) if lora else work.bytes
    weights = each * work.parameters / trained_on.expert / trained_on.tensor
    rest = trained_on.data * trained_on.fsdp * trained_on.context * trained_on.stage
    fsdp = 1 if weights <= WEIGHTS_SHARE * room else rest
    mesh = trained_on.model_copy(update={"data": rest // fsdp, "fsdp": fsdp, "context": 1, "stage": 1})

    row = _cache_bytes(work, mesh, 2 ** math.ceil(math.log2(work.length)))
    wanted = math.ceil(work.config.data.largest_batch / mesh.batch_shards)
    fitting = 2 ** int(math.log2(max(CACHE_SHARE * room / row, 1)))
    rows = min(2 ** math.ceil(math.log2(wanted)), fitting, _MOST_ROWS)
    return Serving(mesh, weights / fsdp, rows * row, rows, math.ceil(wanted / rows))


def sampling_seconds(work: Work, trained_on: MeshConfig, cluster: Cluster, efficiency: Efficiency) -> float:
    """For each token a device reads its weights and its rows' cache, unless the matmuls take longer."""
    served, chip, config = serving(work, trained_on), cluster.chip, work.config
    mesh, spans, new = served.mesh, cluster.spans(served.mesh), config.completion_tokens
    rate = 1e12 * chip.peak_tflops * efficiency.of_matmuls(chip) / chip.devices
    flops, weights = forward_flops(work.model, work.length), served.weight_bytes * mesh.fsdp

    read = weights + served.rows * _cache_bytes(work, mesh, work.length - new / 2)
    token = max(
        read * chip.devices / chip.need("memory_gb_per_s") / 1e9, served.rows * flops / mesh.tensor / rate
    )
    streams, copies = (
        served.rows * work.stream * work.bytes,
        total(work.stack, lambda each: each.experts_per_token),
    )
    waiting = cluster.gather_seconds(weights, spans["fsdp"], work.layers)
    waiting += cluster.gather_seconds(4 * work.layers * streams, spans["tensor"], 4 * work.layers)
    waiting += cluster.all_to_all_seconds(2 * copies * streams, spans["expert"], 2 * work.layers)
    # The samples of one prompt share its reading.
    prefill = flops * (work.length - new) * config.stored_data.largest_batch / cluster.devices / rate
    return served.rounds * new * (token + waiting / efficiency.links) + prefill


def _cache_bytes(work: Work, mesh: MeshConfig, slots: float) -> float:
    """Of a row. A shard of `tensor` has at least one whole head."""

    def of_one(mixing: Heads | Recurrence) -> float:
        if isinstance(mixing, Recurrence):
            return 4 * mixing.heads * mixing.key_dim * mixing.value_dim / mesh.tensor
        return (
            work.bytes * slots * max(mixing.kv_heads / mesh.tensor, 1) * (mixing.key_dim + mixing.value_dim)
        )

    return total(work.stack, lambda layer: of_one(layer.mixing))
