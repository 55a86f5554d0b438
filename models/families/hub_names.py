"""How a family states, once for both directions, which of Hugging Face's tensors hold which of our weights."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np


class Tensor(NamedTuple):
    """`{}` in the name stands for the layer, and a second one for the expert."""

    name: str
    transposed: bool = False
    parts: int = 1
    """How many of our weights lie side by side in it, along the outputs."""
    part: int = 0
    shape: Callable[..., tuple[int, ...]] | None = None
    """From the config and our shape, the tensor's, if they differ."""

    def from_hf(self, hf_tensor: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A view, so that nothing is read yet."""
        whole = hf_tensor.reshape(shape) if self.shape else hf_tensor.T if self.transposed else hf_tensor
        return np.split(whole, self.parts)[self.part]

    def hf_shape(self, config: object, ours: tuple[int, ...]) -> tuple[int, ...]:
        whole = (ours[0] * self.parts, *ours[1:])
        return self.shape(config, *ours) if self.shape else whole[::-1] if self.transposed else whole

    def to_hf(self, config: object, parts: list[np.ndarray]) -> np.ndarray:
        whole = np.concatenate(parts)
        whole = whole.T if self.transposed else whole
        return np.ascontiguousarray(whole.reshape(self.hf_shape(config, parts[0].shape)))


@dataclass(frozen=True)
class Names:
    tensors: Mapping[str, str | Tensor]
    """By the path of our weight, or of its module: a module's `weight`, `scale` and `bias` need no entries."""
    prefix: str
    """What a file lacks if it was saved without the head."""
    heads: tuple[str, ...] = ()
    """Prefixes of the tensors that only some tasks have."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tensors that, where we have no use for them, must repeat another."""

    def and_in_blocks(self, prefix: str, tensors: Mapping[str, str | Tensor]) -> "Names":
        return replace(self, tensors={**self.tensors, **in_blocks(prefix, tensors)})

    def find(self, path: str) -> Tensor:
        module, _, leaf = path.rpartition(".")
        found = self.tensors.get(path) or self.tensors[module]
        tensor = Tensor(found) if isinstance(found, str) else found
        if path in self.tensors:
            return tensor
        return tensor._replace(name=f"{tensor.name}.{'bias' if leaf == 'bias' else 'weight'}")

    def spellings(self, name: str) -> Iterator[str]:
        old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        for each in (name, old):
            yield from (each, each.removeprefix(self.prefix))


def in_blocks(prefix: str, tensors: Mapping[str, str | Tensor]) -> dict[str, str | Tensor]:
    return {
        f"stack.block.{ours}": prefix + hf_tensor
        if isinstance(hf_tensor, str)
        else hf_tensor._replace(name=prefix + hf_tensor.name)
        for ours, hf_tensor in tensors.items()
    }
