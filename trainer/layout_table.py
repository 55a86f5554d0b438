"""How a mesh would split each weight. It needs none of the devices."""

import math

from ..common.errors import InputError
from ..common.process import library_call
from ..common.tables import Table
from ..configs import RunConfig
from ..configs.loading import require_config
from ..configs.mesh import AutoMesh
from ..configs.pipeline import plan_pipeline
from ..runtime.environment import configure_jax


@library_call()
def layout(config: RunConfig, devices: int) -> Table:
    require_config(config)
    if isinstance(config.mesh, AutoMesh):
        raise InputError(
            "What `mesh: auto` chooses depends on the chip. Apply the `overrides` of a plan first."
        )
    config, sizes = config.sized(), config.mesh_on(devices)
    configure_jax()

    from ..models.definition import ModelDef
    from ..models.trees import dotted, flat
    from ..sharding.axes import mesh_axes
    from ..sharding.layout import Layout
    from ..sharding.placement import live_shapes, place_tree

    definition, rows = ModelDef(config.model), []
    pipeline = plan_pipeline(sizes, config.model.main_group.repeats, config.data.common_batch, config.step)
    axes, shapes = flat(definition.axes), flat(definition.shapes)
    placements = place_tree(definition.shapes, definition.axes, Layout.abstract(sizes), pipeline)
    for path, weight in flat(live_shapes(placements)).items():
        splits = zip(axes[path], weight.sharding.spec, strict=True)
        shard = weight.sharding.shard_shape(weight.shape)
        split = ", ".join(f"{axis} over {' x '.join(mesh_axes(over))}" for axis, over in splits if over)
        mib = math.prod(shard) * weight.dtype.itemsize / 2**20
        rows.append([dotted(path), str(shapes[path].shape), split or "not split", str(shard), mib])
    caption = (
        f"mesh={sizes}: each of {devices:,} devices holds {sum(row[-1] for row in rows):,.1f} MiB of weights."
    )
    return Table(["weight", "shape", "split", "on a device", "MiB"], rows, caption)
