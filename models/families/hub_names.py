"""How a family states, once for both directions, which of Hugging Face's tensors hold which of our weights."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple


class Tensor(NamedTuple):
    """`{}` in the name stands for the layer, and a second one for the expert."""

    name: str
    transposed: bool = False
    """In its last two dimensions."""
    part: int = 0
    """Weights that share a tensor lie side by side in this order, along its `axis`, or element by element."""
    axis: int = 0
    interleaved: bool = False
    shape: Callable[..., tuple[int, ...]] | None = None
    """From the config and the shape that all this gives, the tensor's, if they differ."""


type Tensors = dict[str, str | Tensor]
type Patterns = Callable[[Any, Collection[str]], Iterable[str]]


@dataclass(frozen=True)
class Names:
    tensors: Tensors
    """By the path of our weight, or of its module: a module's `weight`, `scale` and `bias` need no entries.
    Those under `stack.block` serve every kind of layer that has none of its own."""
    prefix: str
    """What a file lacks if it was saved without the head."""
    heads: tuple[str, ...] = ()
    """Prefixes of the tensors that only some tasks have."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tensors that, where we have no use for them, must repeat another."""
    alternatives: Tensors = field(default_factory=dict)
    """Another way in which files may hold some of the weights."""
    left_out: tuple[str | Patterns, ...] = ()
    """Modules that published files have beside the model, as regular expressions for what follows the prefix,
    or as functions that make those from the config and the files' names. The first group names them to the user."""

    def and_outside(self, tensors: Tensors) -> "Names":
        return replace(self, tensors={**self.tensors, **tensors})

    def and_in_blocks(self, prefix: str, tensors: Tensors, kind: str = "block") -> "Names":
        return self.and_outside(in_blocks(prefix, tensors, kind))

    def or_in_blocks(self, prefix: str, tensors: Tensors) -> "Names":
        return replace(self, alternatives={**self.alternatives, **in_blocks(prefix, tensors)})

    def without(self, *modules: str | Patterns) -> "Names":
        return replace(self, left_out=(*self.left_out, *modules))

    def find(self, path: str) -> Tensor:
        own, common = (
            re.sub(r"^(stack\.\w+?)_\d+\.", r"\1.", path),
            re.sub(r"^stack\.\w+", "stack.block", path),
        )
        for whole in (own, common):
            module, _, leaf = whole.rpartition(".")
            if whole in self.tensors:
                return _as_tensor(self.tensors[whole])
            if module in self.tensors:
                tensor = _as_tensor(self.tensors[module])
                return tensor._replace(name=f"{tensor.name}.{'bias' if leaf == 'bias' else 'weight'}")
        raise KeyError(path)

    def spellings(self, name: str) -> Iterator[str]:
        old = name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")
        for each in (name, old):
            yield from (each, each.removeprefix(self.prefix))


def unwrapped(name: str) -> str:
    """A tensor of a multimodal model by the name that it has in the text model alone."""
    if not (wrapper := re.match(r"(model\.)?(language_model\.(model\.)?)+", name)):
        return name
    inner = re.sub(r"^blocks\.", "layers.", name[wrapper.end() :])  # As Transformers 5 saves Kimi K2.5.
    return inner if inner.startswith("lm_head.") else f"model.{inner}"


def in_blocks(prefix: str, tensors: Tensors, kind: str = "block") -> dict[str, str | Tensor]:
    named = {ours: _as_tensor(tensor) for ours, tensor in tensors.items()}
    return {f"stack.{kind}.{ours}": each._replace(name=prefix + each.name) for ours, each in named.items()}


def fused(name: str, *ours: str, **how: Any) -> dict[str, str | Tensor]:
    return {path: Tensor(name, part=part, **how) for part, path in enumerate(ours)}


def _as_tensor(tensor: str | Tensor) -> Tensor:
    return Tensor(tensor) if isinstance(tensor, str) else tensor
