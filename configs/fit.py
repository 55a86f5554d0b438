"""Whether a mesh can divide a model and its batch, and if not, which one nearby can."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ..common.errors import InputError
from .data import DataConfig
from .mesh import REST, MeshConfig
from .model import ModelConfig
from .pipeline import plan_pipeline
from .step import StepConfig


@dataclass(frozen=True)
class Workload:
    model: ModelConfig
    data: DataConfig
    step: StepConfig

    def check(self, mesh: MeshConfig) -> None:
        if obstacle := self.obstacle(mesh):
            nearest = self.nearest(mesh)
            raise InputError(
                obstacle + (f" The nearest mesh that works is mesh={nearest}." if nearest else "")
            )

    def obstacle(self, mesh: MeshConfig) -> str | None:
        if obstacle := next(filter(None, (self.axis_obstacle(*axis) for axis in mesh)), None):
            return obstacle
        data, step = self.data, self.step
        parts = mesh.batch_shards * step.microbatches
        for start, batch in data.batch_schedule.items():
            if extra := batch % parts:
                since = f", from step {start}," if isinstance(data.batch_size, dict) else ""
                return (
                    f"data.batch_size={batch}{since} does not split into {parts} equal parts (mesh={mesh} makes "
                    f"{mesh.batch_shards} shards, times step.microbatches={step.microbatches}). "
                    f"Use a multiple of {parts}, such as {batch - extra + parts}, or change the mesh."
                )
        if mesh.stage > 1 and not plan_pipeline(mesh, self.model.main_group.repeats, data.common_batch, step):
            return (
                f"step.interleave={step.interleave} needs step.microbatches to be a multiple of "
                f"mesh.stage={mesh.stage}. Change either, or set step.interleave=null."
            )
        return None

    def meshes(self, devices: int) -> Iterator[MeshConfig]:
        """Every mesh of so many devices that works."""

        def sizes(axes: list[str], devices: int) -> Iterator[dict[str, int]]:
            for size in divisors(devices) if axes[1:] else [devices]:
                if not self.axis_obstacle(axes[0], size):
                    for rest in sizes(axes[1:], devices // size) if axes[1:] else [{}]:
                        yield {axes[0]: size} | rest

        # The most constrained axes first, which prunes the most.
        order = ["tensor", "context", "stage", "expert", "data", "fsdp"]
        meshes = (MeshConfig.model_construct(None, **each) for each in sizes(order, devices))
        return (mesh for mesh in meshes if not self.obstacle(mesh))

    def axis_obstacle(self, axis: str, size: int) -> str | None:
        model, length = self.model, self.data.seq_len
        if size > 1 and axis == "tensor" and model.heads % size:
            return f"mesh.tensor={size} does not divide model.heads={model.heads}."
        if size > 1 and axis == "expert" and (model.expert_count or size) % size:
            return f"mesh.expert={size} does not divide model.experts={model.expert_count}."
        if size > 1 and axis == "context" and length % (2 * size) and not model.fixed_length:
            return f"mesh.context={size} cuts a row into {2 * size} equal parts, but data.seq_len={length}."
        if axis == "stage" and size > model.layers:
            return f"mesh.stage={size} is more than model.layers={model.layers}."
        return None

    def nearest(self, mesh: MeshConfig) -> MeshConfig | None:
        def distance(other: MeshConfig) -> float:
            return sum(abs(math.log(abs(size / getattr(mesh, axis)))) for axis, size in other)

        if REST not in dict(mesh).values():
            # Of meshes equally near, the one that asks least of the links and the user.
            return min(
                self.meshes(mesh.stated_devices),
                key=lambda m: (round(distance(m), 6), -m.fsdp, -m.tensor),
                default=None,
            )
        # The number of devices is not known yet, and the axis at -1 will make up for smaller ones.
        smaller = ([size] if size == REST else divisors(size) for _, size in mesh)
        meshes = (
            mesh.model_copy(update=dict(zip(dict(mesh), s, strict=True))) for s in itertools.product(*smaller)
        )
        return min((other for other in meshes if not self.obstacle(other)), key=distance, default=None)


@functools.cache
def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
