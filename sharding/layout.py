"""Devices arranged as a mesh."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding

from ..configs.mesh import MeshConfig
from .axes import Axes, spec


@dataclass(frozen=True)
class Layout:
    mesh: Mesh

    @classmethod
    def of(cls, sizes: MeshConfig, devices: Sequence[Any]) -> "Layout":
        names, shape = zip(*sizes, strict=True)
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
        # Automatic axes let a user's own model, and Optax, run with no annotation at all.
        return cls(Mesh(grid, names, axis_types=(AxisType.Auto,) * len(names)))

    @property
    def device(self) -> Any:
        """Any one of the devices, to tell what kind they are."""
        return self.mesh.devices.flat[0]

    def tracing(self) -> AbstractContextManager[Any]:
        """Gives logical axes their meaning. It needs no real device, so it serves ahead-of-time compiles."""
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)

    def sharding(self, axes: Axes = (), shape: tuple[int, ...] = ()) -> NamedSharding:
        with self.tracing():
            return NamedSharding(self.mesh, spec(axes, shape))

    def place(self, array: Any, axes: Axes) -> jax.ShapeDtypeStruct:
        """The array's shape and type, with the sharding that its axes give it."""
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=self.sharding(axes, array.shape))
