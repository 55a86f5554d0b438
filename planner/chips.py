"""The catalogue of accelerators in chips.yaml."""

import functools
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import resources

import yaml


@dataclass(frozen=True)
class Chip:
    name: str
    kinds: list[str]
    tflops: dict[str, float]
    memory_gib: float
    memory_gb_per_s: float
    link_gb_per_s: float
    source: str
    devices: int = 1
    torus: int = 0
    pod: int = 0


@functools.cache
def catalogue() -> dict[str, Chip]:
    entries = yaml.safe_load(resources.files(__package__).joinpath("chips.yaml").read_text())
    return {name: Chip(name, **entry) for name, entry in entries.items()}


def find_chip(device_kind: str) -> Chip | None:
    known = (chip for chip in catalogue().values() if any(fnmatchcase(device_kind, k) for k in chip.kinds))
    return next(known, None)


def peak_flops(device_kind: str) -> float | None:
    """FLOP/s of one JAX device in 16 bits, the usual yardstick of MFU whatever the run's precision."""
    chip = find_chip(device_kind)
    return chip and 1e12 * (chip.tflops.get("bf16") or chip.tflops["fp16"]) / chip.devices
