"""Chooses mixed precision, kernels and scanning from the mesh's devices, unless the config says."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.model.lora import Storage
from ..planner.chips import find_chip
from ..planner.search import pipeline_for
from ..sharding.layout import Layout
from .context import ComputeOptions
from .kernel_choice import choose_kernels, verified

_FLOATS = {"f32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}
# The compute capability from which NVIDIA's matrix units have each type.
_NVIDIA_SINCE = {"fp16": 7.0, "int8": 7.5, "bf16": 8.0, "fp8": 8.9, "fp4": 10.0}
# XLA's CPU back end runs straight-line code faster than a loop, but compiles it layer by layer.
# A loop copies each layer's weights, so the wider the layers, the more of them are worth compiling.
_DEEPEST_UNROLLED, _DEEPEST_UNROLLED_IF_WIDE, _WIDE = 12, 48, 512


def choose_compute(
    config: RunConfig, layout: Layout, storage: Storage = "f32"
) -> tuple[ComputeOptions, list[str]]:
    """Also gives what the user should be told once: whatever will be slower than they may expect."""
    step, device = config.step, layout.device
    native = _native_precisions(device)
    sixteen_bits = next((each for each in ("bf16", "fp16") if each in native), "f32")
    precision = sixteen_bits if step.precision == "auto" else step.precision
    quantise = None if precision in _FLOATS else precision
    if quantise and not importlib.util.find_spec("qwix"):
        raise InputError(f"step.precision={precision} needs Qwix. Install meshrun's `quantise` extra.")
    if quantise and step.reduce_in_f32:
        raise InputError(
            f"step.reduce_in_f32 does not work with step.precision={precision}. Use step.precision=bf16."
        )
    if precision == "fp16" and device.platform == "tpu":
        raise InputError("TPUs have no float16. Use step.precision=bf16, which needs no loss scaling.")
    dtype = _FLOATS[sixteen_bits if quantise else precision]
    pipeline = pipeline_for(config, layout.sizes, find_chip(device.device_kind))
    wide = config.model.d_model >= _WIDE
    deep = config.model.layers > (_DEEPEST_UNROLLED_IF_WIDE if wide else _DEEPEST_UNROLLED)
    # Only a loop, and a backward pass that widens them again, keep narrow weights from all being wide at once.
    narrow_on_cpu = storage != "f32" and device.platform == "cpu"
    deep |= narrow_on_cpu
    scan = bool(pipeline) or (step.scan if step.scan is not None else deep or device.platform != "cpu")
    compute = ComputeOptions(
        dtype,
        quantise,
        remat="dots" if narrow_on_cpu and step.remat == "none" else step.remat,
        scan=scan,
        pipeline=pipeline,
        platform=device.platform,
        reduce_in_f32=step.reduce_in_f32,
        capability=_nvidia_capability(device),
        # Frozen weights have no gradient to shrink, so on one device they would only grow by it.
        cast_once=device.platform != "cpu" and not (config.model.lora and layout.mesh.size == 1),
    )
    compute, slow_paths = choose_kernels(config, compute, layout.sizes.context)
    if layout.at_hand and device.platform != "cpu":
        compute, failures = verified(config, compute)
        slow_paths += failures

    def notes() -> Iterator[str]:
        if precision not in native and (device.platform, precision) != ("cpu", "bf16"):
            yield f"{device.device_kind} has no {precision} matrix unit, so it is emulated: as coarse, and no faster."
        yield from slow_paths
        if axis := layout.starved_axis:
            yield (
                f"mesh.{axis} crosses the slow network between slices or nodes. "
                "To keep it off, make data x stage a multiple of their number."
            )
        if pipeline:
            yield (
                f"The pipeline runs {pipeline.microbatches} microbatches, interleaved {pipeline.virtual_stages} times, "
                f"and idles for {pipeline.idle:.0%} of the step."
            )
        if pipeline and layout.sizes.fsdp > 1 and not pipeline.gather_once and step.gather_once is None:
            yield "A stage's weights would not fit whole, so the pipeline gathers them at every tick."

    return compute, list(notes())


def _nvidia_capability(device: Any) -> float:
    is_nvidia = device.platform == "gpu" and "AMD" not in device.device_kind
    return float(device.compute_capability) if is_nvidia else 0


def _native_precisions(device: Any) -> set[str]:
    if capability := _nvidia_capability(device):
        return {"f32", *(name for name, since in _NVIDIA_SINCE.items() if capability >= since)}
    if chip := find_chip(device.device_kind):
        return {"f32", *chip.tflops}
    return {"f32"} if device.platform == "cpu" else {"f32", "bf16"}
