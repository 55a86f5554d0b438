"""Safetensors onto a mesh. Files are mapped, so a host touches only what its own devices hold."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import PyTree

from ...common.errors import InputError
from ...common.paths import is_remote
from ...configs.hub.peft import find_adapter
from ...configs.hub.weight_files import Stored, stored_quantization, stored_tensors
from ..definition import ModelDef
from ..families.hub_names import unwrapped
from ..trees import Params, TreePath, flat
from .peft import AdapterWeights
from .pieces import Index, Pieces, Place, row_blocks
from .quantized import FLOATS, Quantized, mapped, with_scales
from .tensors import HubTensor, hub_tensors

# Not weights: Transformers derives these from the config too.
_BUFFERS = re.compile(r".*(\.attn\.(masked_)?bias|\.rotary_emb\.inv_freq|\.?position_ids)")
# Activations and the cache are not quantised here.
_ACTIVATION_SCALES = r".*[._]((?:input|activation|output|kv?|v)_scale)$"
_ROWS_COMPARED = 64


class HubWeights:
    """Every tensor of the files is matched with one of our weights, refused, or named in `left_out`."""

    def __init__(
        self, name: str, definition: ModelDef, wanted: Callable[[TreePath], bool], merged: bool = True
    ) -> None:
        """Of a PEFT adapter these are its base's weights, with the adapter's factors if `merged`."""
        peft = find_adapter(name)
        self.adapter, self._merged = peft and AdapterWeights(peft, definition), merged
        base, replaced = peft.base if peft else name, self.adapter.replaced if self.adapter else {}
        self._name, self._names, quantization = name, definition.names, stored_quantization(base)
        self._definition, self._downloaded = definition, functools.lru_cache(1)(mapped)
        gone = {spelling for each in replaced for spelling in self._names.spellings(each)}
        stored = with_scales(stored_tensors(base), quantization)
        self._stored = {k: v for k, v in stored.items() if unwrapped(k) not in gone} | replaced
        self._spellings = {unwrapped(each): each for each in self._stored}
        paths = [*filter(wanted, flat(definition.shapes))]
        ways = [self._names, self._names.and_outside(self._names.alternatives)]
        tensors = min(
            ([*hub_tensors(definition, paths, names)] for names in ways),
            key=lambda tensors: sum(not self._spelt(each.name) for each in tensors),
        )
        self._sources: dict[TreePath, dict[tuple[int, ...], HubTensor]] = defaultdict(dict)
        for tensor in filter(self._has, tensors):
            for path in tensor.paths:
                self._sources[path][tensor.place] = tensor
        self.stacked = {path: len(next(iter(places))) for path, places in self._sources.items()}
        """For each weight that the files have, how many of its dimensions a `place` indexes."""
        used = {self._spelt(tensor.name) for tensor in tensors}
        unused = sorted(each for each in self._stored.keys() - used if not _BUFFERS.fullmatch(each))
        unused += self.adapter.unused if self.adapter else []
        bare = {each: unwrapped(each).removeprefix(self._names.prefix) for each in unused}
        patterns = [_ACTIVATION_SCALES] if quantization else []
        for each in self._names.left_out:
            modules = [each] if isinstance(each, str) else each(definition.config, bare.values())
            patterns += [rf"{module}\." for module in modules]
        self.left_out = self._summary(
            {k: v for k, v in bare.items() if not self._repeats_another(k)}, patterns
        )

    def read(self, like: PyTree[jax.ShapeDtypeStruct]) -> Params:
        """Those of the weights that the files have."""
        found = {path: self.array(path, one) for path, one in flat(like).items() if path in self._sources}
        return unflatten_dict(found)

    def array(self, path: TreePath, like: jax.ShapeDtypeStruct, layer: int = 0) -> jax.Array:
        """`like` may be a shorter stack, which begins at `layer`."""

        def part(place: Place, index: Index) -> np.ndarray:
            return self.part(path, (place[0] + layer, *place[1:]) if place else (), index)

        return on_mesh(like, self.stacked[path], part)

    def part(self, path: TreePath, place: Place, index: Index = ()) -> np.ndarray:
        """Without the rows that pad the vocabulary. Where it can be, it is only mapped, in the file's type.
        Of a quantised tensor, only this part's `index` is decoded."""
        if inner := place[self.stacked[path] :]:  # One expert, where the file has them all in one tensor.
            return self.part(path, place[:-1], (slice(inner[-1], inner[-1] + 1), *index))[0]
        tensor = self._sources[path][place]
        stored, number = self._stored[self._spelt(tensor.name)], tensor.paths.index(path)
        if isinstance(stored, Stored):
            # A mapping is let go with its part, or every page that was read would stay in this process.
            part = tensor.split((self._downloaded if is_remote(stored.file) else mapped)(stored))[number][
                index
            ]
        else:
            part = _decoded_part(stored, tensor, number, index)
        return self.adapter.added(path, place, index, part) if self.adapter and self._adapts(path) else part

    def pieces(self, path: TreePath, place: Place) -> Pieces:
        for index in row_blocks(self._definition.unpadded_shape(path)[len(place) :]):
            yield index, self.part(path, place, index)

    def stored_type(self, path: TreePath, place: Place) -> np.dtype | None:
        """None if the weight is computed: from codes, or with an adapter."""
        stored = self._stored[self._spelt(self._sources[path][place[: self.stacked[path]]].name)]
        return (
            np.dtype(FLOATS[stored.dtype]) if isinstance(stored, Stored) and not self._adapts(path) else None
        )

    def _adapts(self, path: TreePath) -> bool:
        return bool(self.adapter and self._merged and path in self.adapter.paths)

    def _summary(self, unused: dict[str, str], patterns: list[str]) -> list[str]:
        heads, modules = [], Counter[str]()
        for name, bare in unused.items():
            if name.startswith(self._names.heads):
                heads.append(name)
            elif match := next(filter(None, (re.match(each, bare) for each in patterns)), None):
                modules[match[1]] += 1
            else:
                raise InputError(
                    f"{self._name}: the tensor {name} is not implemented. Choose a model without it."
                )
        return [*heads, *(f"{module} ({count:,})" for module, count in modules.items())]

    def _has(self, tensor: HubTensor) -> bool:
        if not (spelt := self._spelt(tensor.name)):
            if tensor.name.startswith(self._names.heads):
                return False
            raise InputError(
                f"{self._name} lacks the tensor {tensor.name}. Download it again, or check config.json."
            )
        stored = self._stored[spelt]
        if isinstance(stored, Stored) and stored.dtype not in FLOATS:
            raise InputError(
                f"{self._name}: {spelt} is {stored.dtype}, and has no scales in a format that is implemented. "
                "Choose the model's unquantised, FP8 or MXFP4 release."
            )
        if stored.shape != tensor.shape:
            raise InputError(
                f"{self._name}: {spelt} has shape {stored.shape}, but the config makes it {tensor.shape}. "
                "Check config.json."
            )
        return True

    def _spelt(self, name: str) -> str:
        return next(filter(None, map(self._spellings.get, self._names.spellings(name))), "")

    def _repeats_another(self, name: str) -> bool:
        if not (original := self._spelt(self._names.copies.get(unwrapped(name), ""))):
            return False
        first, second = (_first_rows(self._stored[each]) for each in (name, original))
        if not np.array_equal(first, second):
            raise InputError(
                f"{self._name}: {name} differs from {original}, though config.json ties them. "
                "Set tie_word_embeddings to false there."
            )
        return True


def on_mesh(
    like: jax.ShapeDtypeStruct, stacked: int, part: Callable[[Place, Index], np.ndarray]
) -> jax.Array:
    """Asks for what this host's devices hold, at each place in the first `stacked` dimensions."""

    def shard(index: Index | None) -> np.ndarray:
        ranges = [range(n)[each] for n, each in zip(like.shape, index or (), strict=True)]
        block = np.zeros([len(each) for each in ranges], np.float32)  # Padding rows stay zero.
        for local in np.ndindex(block.shape[:stacked]):
            found = part(
                tuple(each[n] for each, n in zip(ranges, local, strict=False)), (index or ())[stacked:]
            )
            block[local][: len(found)] = found
        return block

    return jax.make_array_from_callback(like.shape, like.sharding, shard)


def _first_rows(stored: Stored | Quantized) -> np.ndarray:
    if isinstance(stored, Stored):
        return mapped(stored)[:_ROWS_COMPARED]
    rows, *others = map(range, stored.shape)
    return stored.decode([rows[:_ROWS_COMPARED], *others])


def _decoded_part(stored: Quantized, tensor: HubTensor, number: int, index: tuple[slice, ...]) -> np.ndarray:
    """What `tensor.split` would make of the whole, from the elements that it would keep."""
    layout, shapes, box = tensor.layout, tensor.part_shapes, [*map(range, stored.shape)]
    if layout.shape:
        return tensor.split(stored.decode(box))[number][index]
    axes = [*range(len(box))]  # The file's for each of ours, and also the reverse.
    if layout.transposed:
        axes[-2:] = axes[:-3:-1]
    if layout.interleaved:
        own = slice(number, None, len(shapes))
    else:
        sizes = [shape[axes[layout.axis]] for shape in shapes]
        own = slice(sum(sizes[:number]), sum(sizes[: number + 1]))
    box[layout.axis] = box[layout.axis][own]
    for axis, wanted in zip(axes, index, strict=False):
        box[axis] = box[axis][wanted]
    return stored.decode(box).transpose(axes)
