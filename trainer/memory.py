"""What takes a device's memory, and what to change when there is too little."""

import ctypes
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax
from jaxtyping import PyTree

from ..common.errors import OutOfMemory
from ..models.sharded import ShardedModel
from ..planner.memory import GIB
from ..sharding.placement import in_host_memory
from .step import TrainStep

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def release_freed_memory() -> None:
    """glibc would keep the hundreds of megabytes that the compiler has used."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def device_bytes(tree: PyTree) -> int:
    """On each device."""
    arrays = (x for x in jax.tree.leaves(tree) if not in_host_memory(x))
    return sum(x.dtype.itemsize * math.prod(x.sharding.shard_shape(x.shape)) for x in arrays)


def state_bytes(step: TrainStep) -> dict[str, int]:
    state, _, frozen, _ = step.arguments
    weights = device_bytes(state.params)
    return {
        "weights": weights + device_bytes(frozen),
        "gradients": weights,
        "optimizer": device_bytes((state.opt_state, state.ema)),
    }


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and bool(
        re.search("RESOURCE_EXHAUSTED|Out of memory", str(error))
        and not re.search("(?i)space[ =][vs]mem|shared memory", str(error))
    )


def bytes_wanted(error: BaseException) -> float | None:
    """The amount that XLA's message names: the program's total on TPUs, the failed allocation elsewhere."""
    match = re.search(r"(?:Used|allocat\w+|temporaries \() ?([\d.]+) ?([KMGT]?)", str(error))
    return match and float(match[1]) * _UNITS.get(match[2], 1)


def explain_shortage(step: TrainStep, wanted: float | None) -> str:
    parts = state_bytes(step)
    state = sum(parts.values())
    text = "Each device holds " + ", ".join(f"{size / GIB:.2f} GiB of {name}" for name, size in parts.items())
    text += " state, and the activations."
    if wanted:
        text += f" XLA asked for {wanted / GIB:,.2f} GiB."
    for_state, for_activations = (
        " or ".join(_state_remedies(step.model)),
        " or ".join(_activation_remedies(step.model)),
    )
    if wanted and wanted > 2 * state:
        return f"{text} Activations take the most: try {for_activations}."
    return f"{text} To shrink the state, try {for_state}. For the activations, try {for_activations}."


@contextmanager
def explaining_shortage(step: TrainStep) -> Iterator[None]:
    """A config that doesn't fit is bad input: starting it again would only fail again."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if re.search("(?i)pinned|host memory|_host_bfc", str(error)):
            raise OutOfMemory(
                f"Out of pinned host memory ({error!s:.200}). Offloading, and a pipeline's saves, need it. Use more "
                "hosts, or raise XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB if you have set it."
            ) from error
        raise OutOfMemory(f"Out of memory. {explain_shortage(step, bytes_wanted(error))}") from error


def _state_remedies(model: ShardedModel) -> Iterator[str]:
    config = model.config
    if (lora := config.model.lora) and lora.base != "nf4":
        yield f"model.lora.base={'bf16' if lora.base == 'f32' else 'nf4'}"
    if model.layout.sizes.data > 1:
        yield "moving devices from mesh.data to mesh.fsdp"
        if not config.step.shard_optimizer:
            yield "step.shard_optimizer=true"
    else:
        yield "more devices along mesh.fsdp"
    if not config.step.offload_optimizer:
        yield "step.offload_optimizer=true"
    if config.optimizer.name == "adamw":
        yield "optimizer.name=adafactor"


def _activation_remedies(model: ShardedModel) -> Iterator[str]:
    step, sizes = model.config.step, model.layout.sizes
    rows = model.config.data.common_batch // (sizes.batch_shards * step.microbatches)
    if step.remat != "offload":
        yield f"step.remat={'offload' if step.remat == 'full' else 'full'}"
    if model.compute.pipeline and model.compute.pipeline.gather_once and sizes.fsdp > 1:
        yield "step.gather_once=false"
    if rows > 1 and not model.compute.pipeline:
        yield f"step.microbatches={step.microbatches * next(n for n in range(2, rows + 1) if rows % n == 0)}"
    yield "a larger mesh.context or mesh.tensor"
