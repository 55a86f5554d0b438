"""What NVIDIA's driver measures of this process's GPUs: utilisation, power and energy."""

import contextlib
import os
import statistics
from collections.abc import Sequence
from typing import Any


class GpuMeter:
    """Never raises. `ordinals` are CUDA's, as in `device.local_hardware_id`."""

    def __init__(self, ordinals: Sequence[int]) -> None:
        self._nvml: Any = None
        self._gpus: list[Any] = []
        with contextlib.suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
            self._gpus = [_handle(pynvml, ordinal) for ordinal in ordinals]
        self._first_joules = self._means().get("gpu_joules")

    def read(self) -> dict[str, float]:
        """Means over the GPUs, of what all of them can tell. `gpu_joules` counts from the meter's making."""
        means = self._means()
        joules = means.pop("gpu_joules", None)
        if joules is not None and self._first_joules is not None:
            means["gpu_joules"] = joules - self._first_joules
        return means

    def close(self) -> None:
        nvml, self._nvml, self._gpus = self._nvml, None, []
        with contextlib.suppress(Exception):
            nvml.nvmlShutdown()

    def _means(self) -> dict[str, float]:
        nvml, means = self._nvml, {}
        for name, ask in {
            "gpu_utilisation": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
            "gpu_watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
            "gpu_joules": lambda gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,  # From Volta on.
        }.items():
            with contextlib.suppress(Exception):
                means[name] = statistics.fmean(map(ask, self._gpus))
        return means


def _handle(nvml: Any, ordinal: int) -> Any:
    """NVML numbers all GPUs in the order of their buses, as CUDA does those of one kind that it may see."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = str(ordinal) if visible is None else visible.split(",")[ordinal].strip()
    if name.isdecimal():
        return nvml.nvmlDeviceGetHandleByIndex(int(name))
    # CUDA takes any unique beginning of a UUID. A MIG slice matches none, and has no meters of its own.
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    (handle,) = (handle for handle in handles if nvml.nvmlDeviceGetUUID(handle).startswith(name))
    return handle
