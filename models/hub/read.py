"""Safetensors onto a mesh. Files are mapped, so a host touches only what its own devices hold."""

import re
from collections import defaultdict
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jaxtyping import PyTree

from ...common.errors import InputError
from ...common.paths import is_remote
from ...configs.hub.weight_files import Stored, stored_tensors
from ..definition import ModelDef
from ..trees import Params, TreePath, flat
from .tensors import HubTensor, hub_tensors

_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
# Not weights: Transformers derives these from the config too.
_BUFFERS = re.compile(r".*(\.attn\.(masked_)?bias|\.rotary_emb\.inv_freq|\.?position_ids)")
_ROWS_COMPARED = 64


class HubWeights:
    """Every tensor of the files is matched with one of our weights, refused, or named in `left_out`."""

    def __init__(self, name: str, definition: ModelDef, wanted: Callable[[TreePath], bool]) -> None:
        self._name, self._stored, self._names = name, stored_tensors(name), definition.names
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
        self.left_out = [each for each in unused if not self._repeats_another(each)]
        if unknown := [each for each in self.left_out if not each.startswith(self._names.heads)]:
            raise InputError(
                f"{name}: the tensor {unknown[0]} is not implemented. Choose a model without it."
            )

    def read(self, like: PyTree[jax.ShapeDtypeStruct]) -> Params:
        """Those of the weights that the files have."""
        found = {path: self._read(path, one) for path, one in flat(like).items() if path in self._sources}
        return unflatten_dict(found)

    def part(self, path: TreePath, place: tuple[int, ...]) -> np.ndarray:
        """In the file's type, and without the rows that pad the vocabulary. Where it can be, it is only mapped."""
        tensor = self._sources[path][place]
        return tensor.split(_mapped(self._stored[self._spelt(tensor.name)]))[tensor.paths.index(path)]

    def _has(self, tensor: HubTensor) -> bool:
        if not (spelt := self._spelt(tensor.name)):
            if tensor.name.startswith(self._names.heads):
                return False
            raise InputError(
                f"{self._name} lacks the tensor {tensor.name}. Download it again, or check config.json."
            )
        stored = self._stored[spelt]
        if stored.dtype not in _TYPES:
            raise InputError(
                f"{self._name}: {spelt} is {stored.dtype}. Choose a model that is not quantised."
            )
        if stored.shape != tensor.shape:
            raise InputError(
                f"{self._name}: {spelt} has shape {stored.shape}, but the config makes it {tensor.shape}. "
                "Check config.json."
            )
        return True

    def _spelt(self, name: str) -> str:
        return next((each for each in self._names.spellings(name) if each in self._stored), "")

    def _repeats_another(self, name: str) -> bool:
        if not (original := self._spelt(self._names.copies.get(name, ""))):
            return False
        first, second = (_mapped(self._stored[each])[:_ROWS_COMPARED] for each in (name, original))
        if not np.array_equal(first, second):
            raise InputError(
                f"{self._name}: {name} differs from {original}, though config.json ties them. "
                "Set tie_word_embeddings to false there."
            )
        return True

    def _read(self, path: TreePath, like: jax.ShapeDtypeStruct) -> jax.Array:
        stacked = self.stacked[path]

        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            ranges = [range(n)[part] for n, part in zip(like.shape, index or (), strict=True)]
            block = np.zeros([len(each) for each in ranges], np.float32)  # Padding rows stay zero.
            for local in np.ndindex(block.shape[:stacked]):
                place = tuple(each[n] for each, n in zip(ranges, local, strict=False))
                part = self.part(path, place)[(index or ())[stacked:]]
                block[local][: len(part)] = part
            return block

        return jax.make_array_from_callback(like.shape, like.sharding, shard)


def _mapped(stored: Stored) -> np.ndarray:
    if not is_remote(stored.file):
        return np.memmap(stored.file, _TYPES[stored.dtype], "r", stored.start, stored.shape)
    with stored.file.open("rb") as file:
        file.seek(stored.start)
        return np.frombuffer(file.read(stored.stop - stored.start), _TYPES[stored.dtype]).reshape(
            stored.shape
        )
