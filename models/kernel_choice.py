"""Chooses the kernels, and on a real chip compares each with its reference before it is trusted."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.model.layers import Heads
from ..runtime import hosts
from .context import ComputeOptions
from .kernels.attention.dispatch import attend
from .kernels.attention.plain import MaskSpec
from .kernels.grouped_matmul import grouped_matmul

_OWN = {
    "attention": {"tpu": "splash", "gpu": "pallas"},
    "grouped_matmul": {"tpu": "megablox", "gpu": "pallas"},
}
_SLOW_PATH = {
    "attention": "Attention takes the slow path",
    "grouped_matmul": "The experts take XLA's grouped matmul, which on a GPU runs every token through every expert",
}
# Of an error's norm to the result's, against float32. Float32 is rounded too, by a TPU's and a GPU's matrix units.
_TOLERANCE, _QUANTISED_TOLERANCE = 0.02, 0.15
_LONGEST_TRIAL, _WIDEST_TRIAL = 2048, 1024


def choose_kernels(
    config: RunConfig, compute: ComputeOptions, context: int
) -> tuple[ComputeOptions, list[str]]:
    """With a note for each that has to take the slow path."""
    notes = []
    for job in _jobs(config):
        wanted = getattr(config.step, job)
        kernel = _OWN[job].get(compute.platform, "xla") if wanted == "auto" else wanted
        if (kernel, wanted) == ("megablox", "auto") and compute.quantise:
            kernel = "xla"  # On a TPU that is a grouped kernel too, and takes 8 bits.
        if obstacle := _obstacle(job, kernel, config, compute, context):
            if wanted != "auto":
                raise InputError(f"step.{job}={wanted} cannot run, because {obstacle}. Use step.{job}=auto.")
            notes.append(f"{_SLOW_PATH[job]}, because {obstacle}.")
        compute = dataclasses.replace(compute, **{job: "xla" if obstacle else kernel})
    return compute, notes


def verified(config: RunConfig, compute: ComputeOptions) -> tuple[ComputeOptions, list[str]]:
    """Without any kernel that fails on a chip of any host."""
    notes = []
    for job in _jobs(config):
        if (kernel := getattr(compute, job)) in ("xla", "reference"):
            continue
        if fault := hosts.first(_fault(job, config, compute)):
            notes.append(f"{_SLOW_PATH[job]}, because the {kernel} kernel {fault}.")
            compute = dataclasses.replace(compute, **{job: "xla"})
    return compute, notes


def attention_errors(config: RunConfig, compute: ComputeOptions) -> Iterator[float]:
    """With each of the model's heads and masks, on documents that end within blocks and on whole rows."""
    lengths = [min(config.data.seq_len, _LONGEST_TRIAL)]
    if compute.attention == "splash" and config.data.seq_len > _LONGEST_TRIAL:
        lengths.append(11 * 128)  # So many blocks take its other backward pass.
    for heads, length in itertools.product(config.model.attention_shapes, lengths):
        mask_spec = MaskSpec(
            heads.window and min(heads.window, length // 2 + 1), config.model.causal, heads.cap
        )
        yield from _attention_errors(heads, mask_spec, compute, length)


def _attention_errors(
    heads: Heads, mask_spec: MaskSpec, compute: ComputeOptions, length: int
) -> Iterator[float]:
    count = 2 * min(heads.heads // heads.kv_heads, 2)
    sides = (count, heads.key_dim), (2, heads.key_dim), (2, heads.value_dim)
    inputs = _normal(compute, *((2, length, *side) for side in sides))
    inputs += [np.linspace(-1, 3, count, dtype=np.float32)] if heads.sinks else []
    packed = 1 + (np.arange(length) > length * np.array([[0.3], [1]])) + (np.arange(length) > 0.9 * length)

    def run(how: ComputeOptions, segment_ids: np.ndarray) -> Callable[..., Array]:
        return lambda q, k, v, *sinks: attend(
            q * heads.key_dim**-0.5, k, v, jnp.asarray(segment_ids), mask_spec, how, *sinks
        )

    plain = dataclasses.replace(compute, attention="reference")
    for segment_ids in [packed, np.ones_like(packed)] if compute.attention == "cudnn" else [packed]:
        yield worst_error(run(compute, segment_ids), run(plain, segment_ids), *inputs)


def grouped_matmul_errors(config: RunConfig, compute: ComputeOptions) -> Iterator[float]:
    """With an empty group, groups that end within tiles, and rows that belong to none."""
    matrices = (matrix for layer in config.model.layer_shapes for matrix in layer.mlp.matrices)
    sides = next((matrix.inputs, matrix.outputs) for matrix in matrices if matrix.experts)
    inputs, outputs = (side if side <= _WIDEST_TRIAL else _WIDEST_TRIAL + side % 256 for side in sides)
    sizes = np.array([300, 0, 13, 500], np.int32)

    def kernel(x: Array, weights: Array) -> Array:
        spare = jnp.full((100, inputs), jnp.nan, x.dtype)
        return grouped_matmul(jnp.concatenate([x, spare]), weights, jnp.asarray(sizes), compute, 0)[: len(x)]

    def one_by_one(x: Array, weights: Array) -> Array:
        groups = jnp.split(x, sizes.cumsum()[:-1])
        return jnp.concatenate([rows @ matrix for rows, matrix in zip(groups, weights, strict=True)])

    yield worst_error(
        kernel, one_by_one, *_normal(compute, (int(sizes.sum()), inputs), (len(sizes), inputs, outputs))
    )


TRIALS = {"attention": attention_errors, "grouped_matmul": grouped_matmul_errors}


def worst_error(kernel: Callable[..., Array], reference: Callable[..., Array], *inputs: Any) -> float:
    """Over the result and the gradient of each input. The reference runs in float32."""

    def with_gradients(function: Callable[..., Array], *inputs: Array) -> list[Array]:
        result, backward = jax.vjp(function, *inputs)
        cotangent = jax.random.normal(jax.random.key(1), result.shape).astype(result.dtype)
        return [x.astype(jnp.float32) for x in (result, *backward(cotangent))]

    run = jax.jit(with_gradients, static_argnums=0)
    actual = jax.device_get(run(kernel, *inputs))
    with jax.default_matmul_precision("highest"):
        expected = jax.device_get(run(reference, *(x.astype(np.float32) for x in inputs)))
    errors = [
        np.linalg.norm(a - b) / max(np.linalg.norm(b), 1) for a, b in zip(actual, expected, strict=True)
    ]
    return float(np.max(errors))


def tolerance(job: str, compute: ComputeOptions) -> float:
    return _QUANTISED_TOLERANCE if job == "grouped_matmul" and compute.quantise else _TOLERANCE


def _jobs(config: RunConfig) -> list[str]:
    needs = {"attention": config.model.attention_shapes, "grouped_matmul": config.model.expert_count}
    return [job for job, needed in needs.items() if needed]


def _fault(job: str, config: RunConfig, compute: ComputeOptions) -> str | None:
    try:
        error = np.max([*TRIALS[job](config, compute)])
    except Exception as failure:  # Pallas, Triton, Mosaic and cuDNN each raise their own.
        return f"failed ({type(failure).__name__}: {' '.join(str(failure).split())[:200]})"
    return None if error < tolerance(job, compute) else f"differs from its reference by {error:.1%}"


def _normal(compute: ComputeOptions, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32).astype(compute.dtype) for shape in shapes]


def _obstacle(job: str, kernel: str, config: RunConfig, compute: ComputeOptions, context: int) -> str | None:
    length, platform = config.data.seq_len, compute.platform
    if kernel in ("splash", "megablox") and platform not in ("tpu", "cpu"):
        return f"{kernel.title()} needs a TPU"
    if kernel == "megablox" and compute.quantise:
        return f"Megablox cannot multiply in {compute.quantise}"
    if kernel == "splash" and length % (multiple := 128 if context == 1 else 256 * context):
        return f"Splash needs data.seq_len={length} to be a multiple of {multiple}"
    if kernel not in ("pallas", "cudnn") or platform == "cpu":
        return None
    if compute.capability < 8:
        return f"the {kernel} kernel needs an NVIDIA GPU from Ampere on"
    shapes = config.model.attention_shapes if job == "attention" else []
    return next(filter(None, (_gpu_obstacle(kernel, heads, compute) for heads in shapes)), None)


def _gpu_obstacle(kernel: str, heads: Heads, compute: ComputeOptions) -> str | None:
    width, widest = max(heads.key_dim, heads.value_dim), 256 if compute.dtype == jnp.float32 else 512
    if width > widest:
        return (
            f"the {kernel} kernel takes heads of up to {widest} in this precision, not model.head_dim={width}"
        )
    if kernel == "cudnn":
        widest = 256 if 9 <= compute.capability < 11 else 128
        if heads.cap:
            return "cuDNN cannot cap scores"
        if heads.sinks or heads.key_dim != heads.value_dim:
            return "cuDNN takes no sinks, and no values of another width than the keys"
        if compute.dtype == jnp.float32:
            return "cuDNN needs a step.precision of 16 bits or fewer"
        if width % 8 or width > widest:
            return f"cuDNN needs model.head_dim={width} to be a multiple of 8, up to {widest}"
    return None
