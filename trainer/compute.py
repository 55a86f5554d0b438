"""Chooses precision, kernels and scanning from the mesh's devices, unless the config says."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp

from ..configs import InputError, RunConfig
from ..configs.pipeline import plan_pipeline
from ..models.context import Compute
from ..planner.chips import find_chip
from ..sharding.layout import Layout

_FLOATS = {"f32": jnp.float32, "bf16": jnp.bfloat16, "fp16": jnp.float16}
# The compute capability from which NVIDIA's matrix units have each type.
_NVIDIA_SINCE = {"fp16": 7.0, "int8": 7.5, "bf16": 8.0, "fp8": 8.9, "fp4": 10.0}
# XLA's CPU back end runs straight-line code faster than a loop, but compiles it layer by layer.
# A loop copies each layer's weights, so the wider the layers, the more of them are worth compiling.
_DEEPEST_UNROLLED, _DEEPEST_UNROLLED_IF_WIDE, _WIDE = 12, 48, 512


def choose_compute(config: RunConfig, layout: Layout) -> tuple[Compute, list[str]]:
    """Also gives what the user should be told once: whatever will be slower than they may expect."""
    step, device = config.step, layout.device
    native = _native_precisions(device)
    sixteen_bits = next((each for each in ("bf16", "fp16") if each in native), "f32")
    precision = sixteen_bits if step.precision == "auto" else step.precision
    quantise = None if precision in _FLOATS else precision
    if quantise and not importlib.util.find_spec("qwix"):
        raise InputError(f"step.precision={precision} needs Qwix. Install meshrun's `quantise` extra.")
    if precision == "fp16" and device.platform == "tpu":
        raise InputError("TPUs have no float16. Use step.precision=bf16, which needs no loss scaling.")
    dtype = _FLOATS[sixteen_bits if quantise else precision]
    attention, slow_path = _choose_attention(config, layout, dtype)
    pipeline = plan_pipeline(layout.sizes, config.model.layers, config.data.batch_size, step)
    wide = config.model.d_model >= _WIDE
    deep = config.model.layers > (_DEEPEST_UNROLLED_IF_WIDE if wide else _DEEPEST_UNROLLED)
    scan = bool(pipeline) or (step.scan if step.scan is not None else deep or device.platform != "cpu")
    compute = Compute(dtype, quantise, attention, step.remat, scan, pipeline, device.platform)

    def notes() -> Iterator[str]:
        if precision not in native and (device.platform, precision) != ("cpu", "bf16"):
            yield f"{device.device_kind} has no {precision} matrix unit, so it is emulated: as coarse, and no faster."
        if slow_path:
            yield f"Attention takes the slow path, because {slow_path}."
        if axis := layout.starved_axis:
            yield (
                f"mesh.{axis} crosses the slow network between slices or nodes. "
                "To keep it off, make data x stage a multiple of their number."
            )
        if pipeline:
            yield (
                f"The pipeline runs {pipeline.microbatches} microbatches, interleaved {pipeline.rounds} times, "
                f"and idles for {pipeline.idle:.0%} of the step."
            )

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


def _choose_attention(config: RunConfig, layout: Layout, dtype: Any) -> tuple[str, str | None]:
    """The kernel, and what stands in the way of the chip's own."""
    device, wanted = layout.device, config.step.attention
    own = {"tpu": "splash", "gpu": "cudnn"}.get(device.platform, "xla")
    kernel = own if wanted == "auto" else wanted
    obstacle = _obstacle(kernel, config, layout, dtype)
    if obstacle and wanted != "auto":
        raise InputError(f"step.attention={wanted} cannot run, because {obstacle}. Use step.attention=auto.")
    return "xla" if obstacle else kernel, obstacle


def _obstacle(kernel: str, config: RunConfig, layout: Layout, dtype: Any) -> str | None:
    device, length, head_dim = layout.device, config.data.seq_len, config.model.head_dim
    if kernel == "splash":
        multiple = 128 if layout.sizes.context == 1 else 256 * layout.sizes.context
        if device.platform not in ("tpu", "cpu"):
            return "Splash needs a TPU"
        if length % multiple:
            return f"Splash needs data.seq_len={length} to be a multiple of {multiple}"
    if kernel == "cudnn" and device.platform != "cpu":
        widest = 256 if _nvidia_capability(device) >= 9 else 128
        if _nvidia_capability(device) < 8:
            return "cuDNN needs an NVIDIA GPU from Ampere on"
        if getattr(config.model, "attention_cap", None):
            return "cuDNN cannot cap scores"
        if dtype == jnp.float32:
            return "cuDNN needs a step.precision of 16 bits or fewer"
        if head_dim % 8 or head_dim > widest:
            return f"cuDNN needs model.head_dim={head_dim} to be a multiple of 8, up to {widest}"
        if length % 2:
            return f"cuDNN needs data.seq_len={length} to be even"
    return None
