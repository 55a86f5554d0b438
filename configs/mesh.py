"""The mesh's section, and its arithmetic."""

import math
from collections.abc import Sequence
from typing import Any, Self

from pydantic import field_validator, model_serializer, model_validator

from ..common.errors import InputError
from .section import Section

REST = -1
_LARGEST_AXIS = 2**20


class MeshConfig(Section):
    """Devices along each axis, slowest link first. One axis may be -1, which takes the devices that are left.
    A `mesh` in a file replaces the one that it extends. `mesh: auto` leaves it to the
    [planner](planning.md#mesh-auto)."""

    data: int = 1
    """Data parallelism: copies of the model, each with its share of the batch."""
    stage: int = 1
    """Pipeline parallelism: splits the layers."""
    fsdp: int = REST
    """Fully sharded data parallelism: splits the batch, and also weights, gradients and optimiser state.
    1 if another axis is -1."""
    expert: int = 1
    """Expert parallelism: splits the experts. To all other weights, and to the batch, it is more `fsdp`."""
    context: int = 1
    """Context parallelism: splits each row's length, and weights as `fsdp` does."""
    tensor: int = 1
    """Tensor parallelism: splits heads, the MLP's width and the vocabulary."""

    @model_validator(mode="before")
    @classmethod
    def _fsdp_yields_the_rest(cls, value: Any) -> Any:
        if isinstance(value, dict) and str(REST) in map(str, value.values()):
            return {"fsdp": 1} | value
        return value

    @field_validator("*")
    @classmethod
    def _positive_or_rest(cls, size: int) -> int:
        if not 1 <= size <= _LARGEST_AXIS and size != REST:
            raise ValueError(
                f"an axis has 1 to {_LARGEST_AXIS:,} devices, or -1 for all that are left, not {size}"
            )
        return size

    @model_validator(mode="after")
    def _one_takes_the_rest(self) -> Self:
        if len(greedy := [f"mesh.{axis}" for axis, size in self if size == REST]) > 1:
            raise ValueError(f"{' and '.join(greedy)} are both -1. Give all but one of them a size")
        return self

    @property
    def stated_devices(self) -> int:
        return abs(math.prod(size for _, size in self))

    @property
    def batch_shards(self) -> int:
        return abs(self.data * self.fsdp * self.expert)

    def filled(self, devices: int) -> Self:
        """This mesh on so many devices, with no -1 left."""
        if devices < 1:
            raise InputError(f"A mesh cannot have {devices} devices. Ask for 1 or more.")
        rest, extra = divmod(devices, self.stated_devices)
        sizes = {axis: rest for axis, size in self if size == REST}
        if extra or (rest != 1 and not sizes):
            wanted = f"a multiple of {self.stated_devices}" if sizes else self.stated_devices
            raise InputError(
                f"mesh={self} needs {wanted} devices, but there are {devices}. Change the mesh (-1 takes "
                "the devices that are left), or simulate devices with --cpu-devices N."
            )
        return self.model_copy(update=sizes)

    def __str__(self) -> str:
        """As an override to paste."""
        shown = [f"{axis}: {size}" for axis, size in self if size != 1]
        return "{" + ", ".join(shown or ["fsdp: 1"]) + "}"


class AutoMesh(MeshConfig):
    """`mesh: auto`, until the devices are known."""

    @model_serializer
    def __str__(self) -> str:
        return "auto"


def across_domains(shape: Sequence[int], domains: int) -> list[int]:
    """How much of each axis lies between interconnect domains: TPU slices, or NVLink nodes.

    The first axes talk least, so they take all that they can.
    """
    between = []
    for size in shape:
        between.append(math.gcd(size, domains))
        domains //= between[-1]
    return between
