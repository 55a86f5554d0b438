"""A model arranged for generating and scoring, on the devices of any mesh."""

import copy
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jaxtyping import Array

from ..configs.mesh import MeshConfig
from ..models.context import Cached
from ..models.sharded import ShardedModel
from ..models.trees import Params, TreePath, flat
from ..planner.chips import find_chip
from ..planner.sampling import CACHE_SHARE, WEIGHTS_SHARE
from ..sharding.axes import Axes
from ..sharding.placement import Placement

_USUAL_GIB, _USABLE = 16, 0.9
_TOKENS_WITHOUT_A_CACHE = 4096


class ServedModel:
    """A token at a time cannot fill a pipeline or be split along a row, and gathering weights for each is slow.

    So all devices but those along `expert` and `tensor` go to `data`, or to `fsdp` if the weights need that.
    """

    def __init__(self, source: ShardedModel) -> None:
        config, layout, self._source = source.config, source.layout, source
        chip, sizes = find_chip(layout.device.device_kind), layout.sizes
        self._bytes = 2**30 * (chip.memory_gib / chip.devices if chip and chip.memory_gib else _USUAL_GIB)
        self._dtypes = {
            path: self._dtype(path, like) for path, like in flat(source.definition.held_shapes).items()
        }
        held = sum(
            x.size * self._dtypes[path].itemsize for path, x in flat(source.definition.held_shapes).items()
        )
        axis = "data" if held / sizes.expert / sizes.tensor <= WEIGHTS_SHARE * self._bytes else "fsdp"
        rest = layout.mesh.size // sizes.expert // sizes.tensor
        sizes = MeshConfig.model_validate(
            {"fsdp": 1, "expert": sizes.expert, "tensor": sizes.tensor, axis: rest}
        )

        self._spare_bytes = (
            _USABLE * self._bytes - held / (sizes.fsdp * sizes.expert * sizes.tensor) if chip else math.inf
        )

        self.model = model = copy.copy(source)
        model.layout, model.compute = layout.reshaped(sizes), source.compute.for_decoding()
        model.jit, self.shards = model.layout.jit, sizes.batch_shards
        self._bound = source.definition.bind(source.definition.held_shapes)
        self.has_cache = bool(getattr(self._bound, "has_stock_attention", False))
        published = getattr(config.model, "max_positions", None) if config.model.init_from else None
        self.reach = max(published or 0, config.data.seq_len)
        """The longest text that the model has learnt to read."""
        self.short_text = config.model.short_text

    def prepare(self, live: Params, consume: bool = False) -> Params:
        """Any part of the source's weights. One that needs no change is not copied."""
        prepared = {}
        for path, array in flat(live).items():
            convert = self._converter(path)
            prepared[path] = jax.block_until_ready(convert(array)) if convert else array
            if convert and consume:
                array.delete()
        return unflatten_dict(prepared)

    def bind(self, prepared: Params) -> Any:
        # The compiler takes the layers out of these stacks again, and so never builds them.
        stacked = {path: jnp.stack(x) if isinstance(x, tuple) else x for path, x in flat(prepared).items()}
        return self.model.definition.bind(unflatten_dict(stacked))

    def cached(self, rows: int, slots: int) -> dict[str, dict[str, Cached]]:
        return self._bound.cached(rows, slots, self.model.compute.dtype) if self.has_cache else {}

    def rows_that_fit(self, slots: int) -> int:
        """On each shard of the batch."""
        if not self.has_cache:  # Every step reads all of every row.
            return _TOKENS_WITHOUT_A_CACHE // slots
        arrays = (self.model.layout.place(x, x.axes) for x in flat(self.cached(1, slots)).values())
        row = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)
        return int(min(CACHE_SHARE * self._bytes, self._spare_bytes / 2) / max(row, 1))

    def _dtype(self, path: TreePath, like: jax.ShapeDtypeStruct) -> Any:
        axes = flat(self._source.definition.held_axes)[path]
        matrix = {"embed", "heads", "mlp"} & {*axes} and like.dtype == jnp.float32 and path[-1] != "scales"
        return jnp.dtype(self._source.compute.dtype if matrix else like.dtype)

    @functools.cache  # noqa: B019
    def _converter(self, path: TreePath) -> Any:
        placement: Placement = flat(self._source.placements)[path]
        axes: Axes = flat(self._source.definition.held_axes)[path]
        apart = not self.model.compute.scan and axes[:1] in (("layers",), ("unstaged_layers",))
        shape, dtype = placement.stored.shape, self._dtypes[path]
        sharding = self.model.layout.sharding(axes[apart:], shape[apart:])
        unchanged = dtype == placement.live.dtype and not (apart or placement.pipeline)
        if unchanged and self.model.layout == self._source.layout:
            return None

        def convert(array: Array, *layer: int) -> Array:
            stored = placement.to_stored(array)
            return (stored[layer] if layer else stored).astype(dtype)

        jitted = self._source.jit(convert, out_shardings=sharding)
        # One small program, where unstacking would compile a copy for each layer.
        return (lambda array: tuple(jitted(array, layer) for layer in range(shape[0]))) if apart else jitted


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
