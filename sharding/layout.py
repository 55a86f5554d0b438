"""Devices arranged as a mesh."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding

from ..configs.mesh import MeshConfig, across_domains
from .axes import Axes, spec


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    sizes: MeshConfig
    # How much of each axis lies within an interconnect domain: a TPU slice, or a GPU node.
    domain_shape: tuple[int, ...]
    device: Any
    """Any one of the devices, to tell what kind they are."""
    at_hand: bool
    """Whether they can run a program, or only have one compiled for them."""

    @classmethod
    def of(cls, sizes: MeshConfig, devices: Sequence[Any], at_hand: bool = True) -> "Layout":
        names, shape = zip(*sizes, strict=True)
        domains = domain_count(devices)
        within = _within_a_domain(shape, domains)
        if domains == 1:
            grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        else:
            grid = mesh_utils.create_hybrid_device_mesh(
                within, across_domains(shape, domains), devices, allow_split_physical_axes=True
            )
        # Automatic axes let a user's own model, and Optax, run with no annotation at all.
        mesh = Mesh(grid, names, axis_types=(AxisType.Auto,) * len(names))
        return cls(mesh, sizes, within, grid.flat[0], at_hand)

    @classmethod
    def abstract(cls, sizes: MeshConfig, device: Any = None, domains: int = 1) -> "Layout":
        """Without devices. It tells how arrays would be split, and with one to stand for all, can lower a step."""
        names, shape = zip(*sizes, strict=True)
        kind = device and AbstractDevice(
            device.device_kind, getattr(device, "core_count", 1), device.platform
        )
        mesh: Any = AbstractMesh(shape, names, (AxisType.Auto,) * len(names), abstract_device=kind)
        return cls(mesh, sizes, _within_a_domain(shape, domains), device, at_hand=False)

    def reshaped(self, sizes: MeshConfig) -> "Layout":
        """The same devices in the same order, so that one program can move arrays between the two."""
        shape, domains = tuple(size for _, size in sizes), self.mesh.size // math.prod(self.domain_shape)
        if isinstance(self.mesh, AbstractMesh):
            return self.abstract(sizes, self.device, domains)
        mesh = Mesh(self.mesh.devices.reshape(shape), self.mesh.axis_names, axis_types=self.mesh.axis_types)
        return replace(self, mesh=mesh, sizes=sizes, domain_shape=_within_a_domain(shape, domains))

    @property
    def slow_axes(self) -> tuple[str, ...]:
        return tuple(
            name for (name, size), fast in zip(self.sizes, self.domain_shape, strict=True) if size > fast
        )

    @property
    def starved_axis(self) -> str | None:
        """The innermost of those that cross the slow network though they need the fast one."""
        return next((axis for axis in reversed(self.slow_axes) if axis not in ("data", "stage")), None)

    def tracing(self) -> AbstractContextManager[Any]:
        """Gives logical axes their meaning. It needs no real device, so it serves ahead-of-time compiles."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        return jit_on(self.mesh, function, **options)

    def sharding(
        self, axes: Axes = (), shape: tuple[int, ...] = (), spread: tuple[str, ...] = ()
    ) -> NamedSharding:
        with self.tracing():
            return NamedSharding(self.mesh, spec(axes, shape, spread))

    def place(self, array: Any, axes: Axes, spread: tuple[str, ...] = ()) -> jax.ShapeDtypeStruct:
        """The array's shape and type, with the sharding that its axes give it."""
        return jax.ShapeDtypeStruct(
            array.shape, array.dtype, sharding=self.sharding(axes, array.shape, spread)
        )


def jit_on(mesh: Mesh, function: Callable[..., Any], **options: Any) -> Any:
    @functools.wraps(function)
    def on_mesh(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return function(*args)

    return jax.jit(on_mesh, **options)


def _within_a_domain(shape: Sequence[int], domains: int) -> tuple[int, ...]:
    return tuple(size // part for size, part in zip(shape, across_domains(shape, domains), strict=True))


def domain_count(devices: Sequence[Any]) -> int:
    return len({getattr(device, "slice_index", 0) for device in devices})
