"""What NVIDIA's driver measures of this process's GPUs: utilisation, power and energy."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any


class GpuMeter:
    """Never raises. `ordinals` are CUDA's, as in `device.local_hardware_id`."""

    def __init__(self, ordinals: Sequence[int]) -> None:
        self._nvml: Any = None
        self._gpus: list[_Gpu] = []
        with contextlib.suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
            self._gpus = [_Gpu(pynvml, _handle(pynvml, ordinal)) for ordinal in ordinals]

    def read(self) -> dict[str, float]:
        """Means over the GPUs, of what all of them support. `gpu_joules` counts from the meter's making."""
        with contextlib.suppress(Exception):
            readings = [gpu.read() for gpu in self._gpus]
            columns = {name: [reading[name] for reading in readings] for name in readings[0]}
            return {name: statistics.fmean(values) for name, values in columns.items() if None not in values}
        return {}

    def close(self) -> None:
        nvml, self._nvml, self._gpus = self._nvml, None, []
        with contextlib.suppress(Exception):
            nvml.nvmlShutdown()


class _Gpu:
    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle
        self._first_millijoules = self._ask(nvml.nvmlDeviceGetTotalEnergyConsumption)
        self._joules, self._watts, self._read_at = 0.0, self._power(), time.monotonic()

    def read(self) -> dict[str, Any]:
        rates, watts, now = (
            self._ask(self._nvml.nvmlDeviceGetUtilizationRates),
            self._power(),
            time.monotonic(),
        )
        if self._first_millijoules is not None:
            millijoules = self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)
            self._joules = (millijoules - self._first_millijoules) / 1000
        elif watts is not None and self._watts is not None:  # GPUs before Volta have no counter.
            self._joules += (self._watts + watts) / 2 * (now - self._read_at)
        self._watts, self._read_at = watts, now
        return {
            "gpu_utilisation": None if rates is None else rates.gpu / 100,
            "gpu_watts": watts,
            "gpu_joules": None if self._first_millijoules is None and watts is None else self._joules,
        }

    def _power(self) -> float | None:
        milliwatts = self._ask(self._nvml.nvmlDeviceGetPowerUsage)
        return None if milliwatts is None else milliwatts / 1000

    def _ask(self, query: Callable[[Any], Any]) -> Any:
        """None if the GPU or its driver cannot tell."""
        with contextlib.suppress(self._nvml.NVMLError_NotSupported, self._nvml.NVMLError_FunctionNotFound):
            return query(self._handle)
        return None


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
