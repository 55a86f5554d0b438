"""The real pynvml, against a stand-in for the driver's library."""

import ctypes
import shutil
import subprocess
import sys

import pynvml
import pytest

from meshrun.trainer.monitor.nvml import GpuMeter

NOT_SUPPORTED, GPU_IS_LOST = 3, 15
LIBRARY = """
#include <stdio.h>

int users, init_error, errors[3], energy_errors[3];
unsigned long long millijoules[3];

int nvmlInitWithFlags(unsigned flags) { users += !init_error; return init_error; }
int nvmlShutdown(void) { users--; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *gpu) { *gpu = index + 1; return index < 3 ? 0 : 2; }
int nvmlDeviceGetUUID(long gpu, char *text, unsigned size) { snprintf(text, size, "GPU-a%ld-ff", gpu); return 0; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *milliwatts) { *milliwatts = 100000 * gpu; return errors[gpu - 1]; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *percent) {
    percent[0] = 30 * gpu;
    percent[1] = 1;
    return errors[gpu - 1];
}
int nvmlDeviceGetTotalEnergyConsumption(long gpu, unsigned long long *total) {
    *total = 5000000000 + millijoules[gpu - 1];
    return errors[gpu - 1] | energy_errors[gpu - 1];
}
"""


class Driver:
    """Three GPUs, which are 30, 60 and 90% busy and draw 100, 200 and 300 W."""

    def __init__(self, path):
        library = ctypes.CDLL(path)
        self.users, self.init_error = (ctypes.c_int.in_dll(library, name) for name in ("users", "init_error"))
        self.errors = (ctypes.c_int * 3).in_dll(library, "errors")
        self.energy_errors = (ctypes.c_int * 3).in_dll(library, "energy_errors")
        self.millijoules = (ctypes.c_ulonglong * 3).in_dll(library, "millijoules")


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Where pynvml now looks for the library, so that a real driver is left alone."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "CDLL", lambda name: ctypes.CDLL(tmp_path / name))
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return tmp_path / "libnvidia-ml.so.1"


@pytest.fixture
def driver(library):
    if not shutil.which("gcc"):
        pytest.skip("the stand-in for NVML needs gcc")
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=LIBRARY.encode(), check=True)
    return Driver(library)


def test_readings_are_means_over_our_gpus_and_energy_counts_from_the_start(driver):
    meter = GpuMeter([0, 2])
    assert meter.read() == pytest.approx({"gpu_utilisation": 0.6, "gpu_watts": 200, "gpu_joules": 0})
    driver.millijoules[:] = 1500, 999_000, 4500
    assert meter.read()["gpu_joules"] == pytest.approx(3)
    assert driver.users.value == 1
    meter.close()
    meter.close()
    assert (driver.users.value, meter.read()) == (0, {})


def test_cudas_ordinals_are_those_of_the_visible_devices(driver, monkeypatch):
    for visible, ordinal, watts in [
        ("2,0", 0, 300),
        ("2, 0", 1, 100),
        ("GPU-a3-ff,GPU-a2", 1, 200),
        ("GPU-a", 0, None),  # Ambiguous.
        ("MIG-a1-ff", 0, None),
        ("", 0, None),
        ("1", 1, None),
        ("7", 0, None),
    ]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert GpuMeter([ordinal]).read().get("gpu_watts") == watts, visible


def test_what_one_gpu_cannot_tell_is_left_out(driver):
    driver.energy_errors[1] = NOT_SUPPORTED
    meter = GpuMeter([0, 1])
    assert meter.read().keys() == {"gpu_utilisation", "gpu_watts"}
    driver.energy_errors[1] = 0  # Without a first reading, the counter would be that since the driver loaded.
    assert meter.read().keys() == {"gpu_utilisation", "gpu_watts"}
    driver.errors[0] = GPU_IS_LOST
    assert meter.read() == {}


def test_a_driver_that_does_not_start_gives_no_readings(driver):
    driver.init_error.value = 9
    meter = GpuMeter([0])
    assert meter.read() == {}
    meter.close()
    assert driver.users.value == 0


@pytest.mark.parametrize("module", [pynvml, None], ids=["no library", "no pynvml"])
def test_a_machine_without_nvml_gives_no_readings(library, monkeypatch, module):
    monkeypatch.setitem(sys.modules, "pynvml", module)
    meter = GpuMeter([0])
    assert meter.read() == {}
    meter.close()
