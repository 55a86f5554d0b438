"""What a logged step records beside its loss: speed, memory, waiting, cost and power."""

import contextlib
import resource
from collections.abc import Sequence
from typing import Any

import jax

from ...common.errors import InputError
from ...configs import RunConfig
from ...configs.families import CustomConfig
from ...configs.model import ModelConfig
from ...configs.other_models import teacher_shape
from ...journal.goodput import GoodputTracker
from ...journal.lines import Row
from ...planner.calibrate import planned_seconds
from ...planner.chips import find_chip, peak_flops
from ...planner.counts import flops_per_step
from ...planner.memory import GIB
from ...sharding.layout import Layout
from .nvml import GpuMeter

_JOULES_IN_A_KWH = 3.6e6


class Gauges:
    def __init__(self, config: RunConfig, goodput: GoodputTracker) -> None:
        self._config, self._goodput, self._earlier_kwh = config, goodput, goodput.energy_kwh
        self._teacher = teacher_shape(config)
        gpus = [device.local_hardware_id for device in jax.local_devices() if device.platform == "gpu"]
        self._meter = GpuMeter(gpus) if gpus else None

    def read(self, step: int, step_seconds: float, data_wait_seconds: float) -> Row:
        row = speed_metrics(self._config, jax.devices(), step, step_seconds, self._teacher) | {
            "data_wait_seconds": data_wait_seconds,
            "memory_gib": max(map(_peak_bytes, jax.local_devices())) / GIB,
            "elapsed_seconds": sum(self._goodput.seconds().values()),
            "cost_usd": self._goodput.cost_usd(),
        }
        row |= self._meter.read() if self._meter else {}
        if (joules := row.pop("gpu_joules", None)) is not None:  # This host's GPUs stand for all.
            kwh = self._earlier_kwh + joules * jax.device_count() / _JOULES_IN_A_KWH
            row["energy_kwh"] = self._goodput.energy_kwh = kwh
        return row

    def close(self) -> None:
        if self._meter:
            self._meter.close()


def speed_metrics(
    config: RunConfig, devices: Sequence[Any], step: int, seconds: float, teacher: ModelConfig | None = None
) -> Row:
    """`seconds` are those of a step with that one's batch size."""
    data, peak = config.data, peak_flops(devices[0].device_kind)
    rows = data.batch_size_at(step)
    if any(isinstance(each, CustomConfig) for each in (config.model, teacher)):
        peak = None  # Its operations are unknown.
    flops = flops_per_step(config.with_keys("data", batch_size=rows), teacher)
    metrics = {
        "tokens": data.tokens_until(step),
        "step_seconds": seconds,
        "tokens_per_s": rows * data.seq_len / seconds,
        "mfu": peak and flops / (seconds * peak * len(devices)),
    }
    if isinstance(data.batch_size, int):
        return metrics
    rows_left = data.rows_until(config.run.steps) - data.rows_until(step)
    return metrics | {"batch_size": rows, "seconds_left": seconds * rows_left / rows}


def usd_per_hour(config: RunConfig, devices: Sequence[Any]) -> float | None:
    """For all of the devices."""
    chip, given = find_chip(devices[0].device_kind), config.log.usd_per_hour
    each = chip.usd_per_hour if given is None and chip else given
    return None if each is None else each * len(devices) / (chip.devices if chip else 1)


def planned_step_seconds(config: RunConfig, layout: Layout) -> float | None:
    if chip := find_chip(layout.device.device_kind):
        with contextlib.suppress(InputError):  # A model or a cluster that the planner cannot count.
            return planned_seconds(chip, config, layout.sizes)
    return None


def _peak_bytes(device: Any) -> int:
    if stats := device.memory_stats():
        # A TPU counts a program's scratch memory apart, as reserved.
        return stats.get("peak_bytes_in_use", 0) + stats.get("peak_bytes_reserved", 0)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class StepTimer:
    """Time spent on saves, evaluations and checks is no part of a step."""

    def __init__(self, goodput: GoodputTracker) -> None:
        self._goodput = goodput
        self.restart(0)

    def restart(self, step: int) -> None:
        self._step, self._then = step, self._goodput.seconds()

    def read(self, step: int) -> tuple[float, float]:
        """Seconds for a step since the restart, and how many of them went to waiting for data."""
        now, steps = self._goodput.seconds(), step - self._step
        stepping, waiting = ((now[activity] - self._then[activity]) / steps for activity in ("steps", "data"))
        return stepping + waiting, waiting
