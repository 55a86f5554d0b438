"""Each device alone: its matrix rate, its memory bandwidth, and whether its answers are right."""

# To Pyright, `jax.Device` is a variable.
# pyright: reportInvalidTypeForm=false

import functools
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped, UInt32

from ..planner.chips import find_chip, peak_flops
from . import hosts

_TRIALS = 5
# Tuned matmuls reach from half (MI300X) to nine tenths (A100) of the catalogue's peak.
_OF_PEAK = 0.35
_OF_PEERS = 0.8
_OF_CPU_PEERS = 0.25  # They share their cores with everything else.
_PASSES = 4


@dataclass(frozen=True)
class Device:
    id: int
    name: str
    host: str
    kind: str
    tflops: float
    memory_gb_per_s: float
    peak_tflops: float | None
    peak_memory_gb_per_s: float | None
    multiplies_right: bool
    remembers_right: bool

    def __str__(self) -> str:
        return f"{self.name} on {self.host}"


def survey() -> list[Device]:
    """Every device of the job."""
    mine = [*map(asdict, _at_their_best(brief=False))]
    return [Device(**device) for each in hosts.gather(mine) for device in each]


def brief_survey() -> list[Device]:
    """Fits between two steps, and only the leader hears the result. It is too small to reach a chip's peak."""
    return _on_the_leader(_at_their_best(brief=True))


def faults(devices: list[Device]) -> Iterator[str]:
    for device in devices:
        if not device.multiplies_right:
            yield f"{device} gives wrong answers in a matmul. Don't train on it."
        if not device.remembers_right:
            yield f"{device} gives wrong answers from its memory. Don't train on it."
    yield from (complaint for _, complaint in slow(devices))


def slow(devices: list[Device]) -> Iterator[tuple[Device, str]]:
    for figure, unit in (("tflops", "TFLOP/s"), ("memory_gb_per_s", "GB/s of memory bandwidth")):
        for kind in sorted({device.kind for device in devices}):
            alike = [device for device in devices if device.kind == kind]
            usual = statistics.median_high(getattr(device, figure) for device in alike)
            for device in alike:
                rate, peak = getattr(device, figure), getattr(device, f"peak_{figure}")
                if rate < usual * (_OF_CPU_PEERS if kind == "cpu" else _OF_PEERS):
                    yield device, f"{device} is slow: {rate:.4g} {unit}, where its peers reach {usual:.4g}."
                elif peak and rate < peak * _OF_PEAK:
                    yield (
                        device,
                        f"{device} is slow: {rate:.4g} {unit}, {rate / peak:.0%} of its peak of {peak:g}.",
                    )


def _best(old: Device, new: Device) -> Device:
    """Slowness may be noise, and is forgiven. A wrong answer is not."""
    return replace(
        old,
        tflops=max(old.tflops, new.tflops),
        memory_gb_per_s=max(old.memory_gb_per_s, new.memory_gb_per_s),
        multiplies_right=old.multiplies_right and new.multiplies_right,
        remembers_right=old.remembers_right and new.remembers_right,
    )


def _at_their_best(brief: bool) -> list[Device]:
    """This process's devices. While one of the job's looks slow, all are measured again."""
    mine = _one_pass(brief)
    for _ in range(_PASSES - 1):
        if not hosts.from_leader(any(slow(_on_the_leader(mine)))):
            break
        mine = [_best(*pair) for pair in zip(mine, _one_pass(brief), strict=True)]
    return mine


def _on_the_leader(mine: list[Device]) -> list[Device]:
    return [Device(**device) for each in hosts.to_leader([*map(asdict, mine)]) for device in each]


def _one_pass(brief: bool) -> list[Device]:
    """Hosts work side by side. On each, the processes and their devices take turns."""
    neighbours = hosts.gather(hosts.number(), among=socket.gethostname())
    mine = []
    for turn in range(hosts.from_leader(max(hosts.to_leader(len(neighbours)), default=0))):
        if turn == neighbours.index(hosts.number()):
            mine = [_measure(device, brief) for device in jax.local_devices()]
        hosts.barrier("turn")
    return mine


def _measure(device: jax.Device, brief: bool) -> Device:
    kind = device.device_kind
    chip = None if "MIG" in kind else find_chip(kind)  # A part of a GPU has no entry of its own.
    if device.platform == "cpu":
        width, dtype, words, calls = 512, jnp.float32, 1 << 23, 1
    else:
        # TPUs have no float16, and GPUs before the A100 no bfloat16.
        dtype = jnp.bfloat16 if device.platform != "gpu" or (chip and "bf16" in chip.tflops) else jnp.float16
        width, words, calls = 8192, 1 << 27, 10
    if brief:
        width, words, chip = width // 2, words // 16, None

    factors = _factors(width)
    a, b = (jax.device_put(factor.astype(dtype), device) for factor in factors)
    product_seconds, product, _ = best_time(lambda _: multiply(a, b), a, calls)

    pattern = np.arange(words, dtype=np.uint32) * np.uint32(0x9E3779B1)  # Every bit takes both values.
    sweep_seconds, swept, sweeps = best_time(increment, jax.device_put(pattern.copy(), device), calls)

    peak = chip and peak_flops(kind)
    return Device(
        id=device.id,
        name=f"{device.platform}:{device.local_hardware_id or 0} of process {hosts.number()}",
        host=socket.gethostname(),
        kind=kind,
        tflops=2 * width**3 / product_seconds / 1e12,
        memory_gb_per_s=2 * pattern.nbytes / sweep_seconds / 1e9,
        peak_tflops=peak and peak / 1e12,
        peak_memory_gb_per_s=chip and chip.need("memory_gb_per_s") / chip.devices,
        multiplies_right=_is_product(np.asarray(product), *factors),
        remembers_right=np.array_equal(swept, pattern + np.uint32(sweeps)),
    )


@jax.jit
def multiply(a: Float[Array, "n n"], b: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return jnp.dot(a, b, preferred_element_type=jnp.float32)


@functools.partial(jax.jit, donate_argnums=0)
def increment(x: UInt32[Array, " words"]) -> UInt32[Array, " words"]:
    return x + 1


def _factors(width: int) -> Shaped[np.ndarray, "2 n n"]:
    """Integers so small that 16 bits hold them, and float32 holds every partial sum: nothing is rounded."""
    return np.random.default_rng(0).integers(-16, 17, (2, width, width), np.int8)


def _is_product(
    c: Float[np.ndarray, "n n"], a: Shaped[np.ndarray, "n n"], b: Shaped[np.ndarray, "n n"]
) -> bool:
    """Freivalds' check, C v = A (B v), which is exact in float64 and spares the host the product itself."""
    v = np.random.default_rng(1).integers(1, 1024, len(c)).astype(np.float64)
    return np.array_equal(c, np.rint(c)) and np.array_equal(c @ v, a @ (b @ v))


def best_time(step: Callable[[Array], Array], x: Array, calls: int) -> tuple[float, Array, int]:
    """Seconds for one `x = step(x)`, the final `x`, and the steps taken. Noise only ever adds time."""
    times = []
    for _ in range(_TRIALS):  # The first also compiles, and so is not the best.
        began = time.perf_counter()
        for _ in range(calls):  # Queued without waiting, so that an accelerator never idles for Python.
            x = step(x)
        jax.block_until_ready(x)
        times.append((time.perf_counter() - began) / calls)
    return min(times), x, _TRIALS * calls
