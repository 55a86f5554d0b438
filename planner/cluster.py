"""So many chips, in nodes or slices, and how long a collective takes among them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..common.errors import InputError
from ..configs.mesh import MeshConfig, across_domains
from .chips import MOST_CHIPS, Chip, catalogue, chip_named, parse_on
from .slices import TpuCluster, slice_shapes, tpu_cluster

AXES = tuple(MeshConfig.model_fields)
COMPILABLE_GPUS = ("a100", "a100-40gb", "h100", "h200", "b200")
# Assumed, not measured: seconds for each doubling of a collective's members.
_FAST_LATENCY = 5e-6
_SLOW_LATENCY = {"infiniband": 20e-6, "roce": 40e-6, "dcn": 200e-6}


class AxisSpan(NamedTuple):
    """How a mesh axis lies: so many devices on fast links, times so many domains, each `stride` apart."""

    within: int
    between: int
    stride: int

    def joined(self, other: "AxisSpan") -> "AxisSpan":
        stride = other.stride if other.between > 1 else self.stride
        return AxisSpan(self.within * other.within, self.between * other.between, stride)


@dataclass(frozen=True)
class Cluster:
    chip: Chip
    chips: int
    domains: int
    """Nodes, or TPU slices."""

    @classmethod
    def of(cls, chip: Chip, chips: int, slices: int | None = None) -> "Cluster":
        if chip.torus:
            return cls(chip, chips, tpu_cluster(chip, chips, slices).slices)
        node = int(chip.need("node")) if chips > 1 else 1
        if chips > node and (extra := chips % node):
            raise InputError(
                f"--on {chip.name}:{chips}: a node has {node} chips. The nearest are {chip.name}:{chips - extra} and "
                f"{chip.name}:{chips - extra + node}; --assume node=N changes it."
            )
        return cls(chip, chips, -(-chips // node))

    @cached_property
    def devices(self) -> int:
        return self.chips * self.chip.devices

    def spans(self, mesh: MeshConfig) -> dict[str, AxisSpan]:
        sizes = [getattr(mesh, axis) for axis in AXES]
        between = across_domains(sizes, self.domains)
        return {
            axis: AxisSpan(size // between[n], between[n], math.prod(between[n + 1 :]))
            for n, (axis, size) in enumerate(zip(AXES, sizes, strict=True))
        }

    def gather_seconds(self, size: float, span: AxisSpan, calls: float) -> float:
        """For all-gathers or reduce-scatters whose whole arrays add up to `size` bytes on each device."""
        within, between = span.within, span.between
        fast = size * (1 - 1 / within) / self._fast_rate(within) if within > 1 else 0
        slow = size / within * (1 - 1 / between) / self._slow_rate(span) if between > 1 else 0
        latency = _FAST_LATENCY * math.log2(within) + _SLOW_LATENCY[self.chip.fabric] * math.log2(between)
        return max(fast, slow) + calls * latency

    def all_to_all_seconds(self, size: float, span: AxisSpan, calls: float) -> float:
        """Unlike in a gather, all that is bound for another domain leaves by the sender's own link."""
        slow = size * (1 - 1 / span.between) / self._slow_rate(span) if span.between > 1 else 0
        return max(self.gather_seconds(size, span, 0), slow) + self.gather_seconds(0, span, calls)

    def send_seconds(self, size: float, span: AxisSpan, calls: float) -> float:
        if span.between > 1:
            return size / self._slow_rate(span) + calls * _SLOW_LATENCY[self.chip.fabric]
        return size / self._fast_rate(2) + calls * _FAST_LATENCY

    def _fast_rate(self, members: int) -> float:
        chip, domain = self.chip, self.devices // self.domains
        rate = 1e9 * chip.need("link_gb_per_s") / chip.devices
        if chip.links == "pairs":
            return rate * min((members - 1) / max((chip.node or domain) * chip.devices - 1, 1), 1)
        if chip.links == "torus":
            # A few chips lie along one dimension, and a whole slice along all. Small slices close no rings.
            rings = domain // chip.devices >= (256 if chip.torus == 2 else 64)
            return rate * max(1 / chip.torus, math.log(members, domain)) * (1 if rings else 0.5)
        return rate

    def _slow_rate(self, span: AxisSpan) -> float:
        chip = self.chip
        rate = 1e9 / 8 * chip.need("network_gbit_per_s") / chip.devices
        if chip.topology == "torus":  # Rings whose neighbours are several hops apart share the links between.
            side = max(round(self.domains ** (1 / 3)), 2)
            hops = span.stride / side ** math.floor(math.log(span.stride, side) + 1e-9)
            return rate / max(min(hops, side - hops), 1)
        leaving = min(span.stride / chip.group, 1) if span.stride * span.between > chip.group else 0
        detour = 2 if chip.topology == "dragonfly" else 1  # Spreading the load takes two global links.
        return rate / max(leaving * chip.oversubscription * detour, 1)

    def __str__(self) -> str:
        return f"{self.chip.name}:{self.chips}"


def compilable(text: str, slices: int | None = None) -> TpuCluster | Cluster:
    """What `--on CHIP:COUNT` means to `meshrun compile`."""
    name, count = parse_on(text)
    if (chip := chip_named(name, catalogue())).torus:
        return tpu_cluster(chip, count, slices)
    if chip.name not in COMPILABLE_GPUS:
        known = [*(each.name for each in catalogue().values() if each.torus), *COMPILABLE_GPUS]
        raise InputError(
            f"--on {text}: meshrun cannot compile for {chip.name}. Use one of {', '.join(known)}."
        )
    if slices:
        raise InputError(f"--slices is for TPUs. {chip.name} comes in nodes of {chip.node}, so leave it out.")
    return Cluster.of(chip, count)


def usual_clusters(chip: Chip, fewest: float, most: int = MOST_CHIPS) -> Iterator[Cluster]:
    """Sizes that exist and that batches divide: one, or three, times a power of two."""
    unit = 1 if chip.torus else chip.node or 1
    counts = {odd * base << shift for odd in (1, 3) for base in (1, unit) for shift in range(20)}
    for count in sorted(count for count in counts if fewest <= count <= most):
        if count <= chip.pod and count not in slice_shapes(chip):
            continue
        if chip.torus or count <= unit or count % unit == 0 or not chip.node:
            yield Cluster.of(chip, count)
