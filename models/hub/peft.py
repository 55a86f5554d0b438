"""Between PEFT's LoRA tensors and the adapters of our weights, in both directions.

PEFT has one pair of factors for each module of Transformers, which may hold several of our matrices, and one for
each parameter that holds all experts of a layer.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import InputError
from ...configs.hub.model_types import WRAPPERS
from ...configs.hub.peft import MERGE, PeftAdapter
from ...configs.hub.source_files import adapter_tensors
from ...configs.hub.weight_files import Stored
from ..definition import ModelDef
from ..families.hub_names import unwrapped
from ..trees import TreePath, flat
from .pieces import Factors, Index, Place, outputs_first
from .quantized import FLOATS, mapped
from .tensors import HubTensor, hub_tensors

PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")
# PEFT wraps a module once for each parameter that it adapts, the first innermost.
_STACKS = ("gate_up_proj", "down_proj")
# Of these, AutoModelForCausalLM builds only the text model. PEFT ignores the names that a class lacks.
_ALSO_TEXT_ONLY = ("qwen3_5", "qwen3_5_moe")
# Modules that Transformers 5 saves under one name and holds under another.
_RENAMED = {
    r"^(vit\.)encoder\.layer\.": r"\1layers.",
    r"^(vit\..*)\.attention\.(q|k|v)(uery|ey|alue)$": r"\1.\2_proj",
    r"^(vit\..*attention)\.output\.dense$": r"\1.o_proj",
    r"^(vit\..*)\.intermediate\.dense$": r"\1.mlp.fc1",
    r"^(vit\..*)\.output\.dense$": r"\1.mlp.fc2",
}

type Adapters = Callable[[TreePath, Place], Factors | None]


class _Pair(NamedTuple):
    down: Stored
    up: Stored
    of_table: bool
    module: str


class AdapterWeights:
    """Every tensor of the file adapts one of our weights, or is in `replaced` or `unused`."""

    def __init__(self, adapter: PeftAdapter, definition: ModelDef) -> None:
        self._adapter, self._definition, names = adapter, definition, definition.names
        self._mapped = functools.lru_cache(4)(mapped)
        self.replaced: dict[str, Stored] = {}
        """Whole tensors that take the place of the base's, such as those of `modules_to_save`."""
        pairs = self._sorted_out()
        self._pairs: dict[TreePath, dict[Place, tuple[HubTensor, _Pair]]] = defaultdict(dict)
        for way in (names, names.and_outside(names.alternatives)):
            for tensor in hub_tensors(definition, flat(definition.shapes), way):
                spellings = (each for name in _modules(tensor) for each in names.spellings(name))
                if pair := pairs.pop(next(filter(pairs.__contains__, spellings), ""), None):
                    self._check(tensor, pair)
                    for path in tensor.paths:
                        self._pairs[path][tensor.place] = tensor, pair
        self.paths, self.unused = {*self._pairs}, [f"{module}.lora_A" for module in pairs]
        self._check_ties()

    def factors(self, path: TreePath, place: Place) -> Factors | None:
        places = self._pairs.get(path, {})
        if not (found := places.get(place) or places.get(place[:1])):
            return None
        tensor, pair = found
        down, up = self._mapped(pair.down), self._mapped(pair.up)
        if pair.of_table:
            down, up = up.T, down.T
        if experts := _experts(tensor):
            down, up = np.split(down, experts)[place[1]], up[:, place[1] :: experts]
        up = up[_rows(tensor)[tensor.paths.index(path)]]
        return Factors(down, up, self._adapter.scale(pair.module, len(down)))

    def added(self, path: TreePath, place: Place, index: Index, weight: np.ndarray) -> np.ndarray:
        """`weight` is that `index` of the base's, at `place`."""
        if weight.ndim > 2:
            experts = range(self._definition.unpadded_shape(path)[1])[index[0] if index else slice(None)]
            each = zip(experts, weight, strict=True)
            return np.stack([self.added(path, (*place, n), index[1:], matrix) for n, matrix in each])
        factors = self.factors(path, place)
        return weight.astype(np.float32) + (factors.change(path, index) if factors else 0)

    def of_rank(self, path: TreePath, place: Place, rank: int) -> Factors | None:
        """An export of ours gives a fused module the ranks of all its parts, and each part uses only its own."""
        factors = self.factors(path, place)
        if factors and len(factors.down) > rank:
            used = factors.up.any(0)
            factors = Factors(factors.down[used], factors.up[:, used], factors.scale)
        return factors if factors and len(factors.down) == rank else None

    def _sorted_out(self) -> dict[str, _Pair]:
        halves, adapter = defaultdict(dict), self._adapter
        for key, stored in adapter_tensors(adapter).items():
            name = key.removeprefix(PREFIX)
            if stored.dtype not in FLOATS:
                raise InputError(f"{adapter.name}: {key} is {stored.dtype}. Save the adapter in float32.")
            if match := _FACTOR.fullmatch(name):
                halves[match[1], bool(match[2])][match[3]] = stored
            else:
                self.replaced[unwrapped(name.replace(".base_layer.", "."))] = stored
        pairs = {}
        for (module, of_table), half in halves.items():
            if len(half) < 2:
                raise InputError(f"{adapter.name}: {module} has only lora_{min(half)}. Download it again.")
            owner = module.removesuffix(".base_layer")
            if (f"{owner}.base_layer", False) in halves:
                module = f"{owner}.{_STACKS[owner == module]}"
            else:
                parameters = (f"{module}.{each}" for each in (*_STACKS, "weight"))
                module = next(filter(adapter.targets_parameter, parameters if _owns(module) else ()), module)
            pairs[unwrapped(module).removesuffix(".weight")] = _Pair(half["A"], half["B"], of_table, module)
        return pairs

    def _check(self, tensor: HubTensor, pair: _Pair) -> None:
        down, up, fits = pair.down.shape, pair.up.shape, False
        if len(tensor.part_shapes[0]) > 1 and len(down) == 2 and not tensor.layout.shape:
            inputs, outputs = _sides(tensor)[0][1], sum(outputs for outputs, _ in _sides(tensor))
            inputs, outputs = (outputs, inputs) if pair.of_table else (inputs, outputs)
            fits = (down[1], up) == (inputs, (outputs, down[0])) and not down[0] % (_experts(tensor) or 1)
        if not fits:
            raise InputError(
                f"{self._adapter.name}: the factors of {pair.module} have shapes {down} and {up}, which do not "
                f"fit {tensor.shape} in {self._adapter.base}. Check that this is its base, or: {MERGE}"
            )

    def _check_ties(self) -> None:
        """PEFT changes a tied embedding and head apart from each other."""
        own = {tensor.name: tensor for tensor in hub_tensors(self._definition, flat(self._definition.shapes))}
        for copy, original in self._definition.names.copies.items():
            if copy in own or original not in own:
                continue
            head, table = self.replaced.get(copy), self.replaced.get(original)
            alike = np.array_equal(mapped(head), mapped(table)) if head and table else head == table
            adapted = own[original].paths[0] in self.paths or copy.replace("weight", "lora_A") in self.unused
            if adapted or not alike:
                raise InputError(
                    f"{self._adapter.name} changes {original} or {copy} alone, and {self._adapter.base} ties them. "
                    "Save the base untied, with tie_word_embeddings=False, and name that in adapter_config.json."
                )


def peft_files(
    definition: ModelDef, adapters: Sequence[Adapters], scale: float, model_type: str
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors and the settings of one adapter that adds what all of these do: it has their ranks together.

    `model_type` is the base's, which may hold the text model beside towers.
    """
    names, tensors, ranks, parameters, transposed = definition.names, {}, {}, [], False
    for tensor in hub_tensors(definition, flat(definition.shapes), names.and_outside(names.alternatives)):
        experts = _experts(tensor)
        places = [(*tensor.place, n) for n in range(experts)] or [tensor.place]
        joined = [_joined(tensor, place, adapters, scale) for place in places]
        if not (rank := max(len(down) for down, _ in joined)):
            continue
        down = np.concatenate([np.pad(each, [(0, rank - len(each)), (0, 0)]) for each, _ in joined])
        up = np.stack([np.pad(each, [(0, 0), (0, rank - each.shape[1])]) for _, each in joined], -1)
        keys = _in_base(_modules(tensor)[0], model_type)
        modules = [*keys, *_modules(tensor)[1:]]
        ranks |= dict.fromkeys(modules, rank)
        parameters += modules if experts else []
        transposed |= tensor.layout.transposed and not experts
        tensors |= dict.fromkeys(keys, (down, up.reshape(len(up), -1)))
    rank = Counter(ranks.values()).most_common(1)[0][0]
    settings = {
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {name: scale * own for name, own in ranks.items() if own != rank},
        # Whole names: PEFT takes a bare `up_proj` for the routed experts' too, and `q_proj` for a tower's.
        "target_modules": [name for name in ranks if name not in parameters],
        "fan_in_fan_out": transposed,
    }
    return dict(_keyed(tensors, parameters)), settings | (
        {"target_parameters": parameters} if parameters else {}
    )


def _in_base(module: str, model_type: str) -> list[str]:
    if model_type not in WRAPPERS:
        return [module]
    inside = module.replace("model.", "model.language_model.", 1)
    return [inside, module] if model_type in _ALSO_TEXT_ONLY else [inside]


def _keyed(pairs: dict[str, Any], parameters: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    for name, pair in pairs.items():
        owner, _, leaf = name.rpartition(".")
        inner = leaf == _STACKS[0] and f"{owner}.{_STACKS[1]}" in pairs
        module = (f"{owner}.base_layer" if inner else owner) if name in parameters else name
        yield from zip((f"{PREFIX}{module}.lora_{half}.weight" for half in "AB"), pair, strict=True)


def _joined(
    tensor: HubTensor, place: Place, adapters: Sequence[Adapters], scale: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each part's `up` is zero in the rows of the others."""
    found = [(n, each) for n, path in enumerate(tensor.paths) for of in adapters if (each := of(path, place))]
    if not found and not _experts(tensor):
        return np.zeros((0, 0)), np.zeros((0, 0))
    sides, rank = _sides(tensor), sum(len(each.down) for _, each in found)
    down = np.zeros((rank, sides[0][1]), np.float32)
    up, first = np.zeros((sum(outputs for outputs, _ in sides), rank), np.float32), 0
    for number, each in found:
        own = slice(first, first := first + len(each.down))
        down[own], up[_rows(tensor)[number], own] = (
            each.down,
            each.up.astype(np.float32) * (each.scale / scale),
        )
    return down, up


def _owns(module: str) -> bool:
    """Whether a bare `down_proj` among the `target_parameters` may mean a parameter of this module."""
    return not module.endswith("_proj")


def _modules(tensor: HubTensor) -> list[str]:
    saved = held = tensor.name.removesuffix(".weight")
    for pattern, replacement in _RENAMED.items():
        held = re.sub(pattern, replacement, held)
    return [*dict.fromkeys([held, saved])]


def _experts(tensor: HubTensor) -> int:
    return tensor.part_shapes[0][0] if len(tensor.part_shapes[0]) > 2 else 0


def _sides(tensor: HubTensor) -> list[tuple[int, ...]]:
    """Each part's outputs and inputs."""
    return [shape[-2:] if outputs_first(tensor.paths[0]) else shape[:-3:-1] for shape in tensor.part_shapes]


def _rows(tensor: HubTensor) -> list[slice]:
    """Each part's among the module's outputs."""
    sizes = [outputs for outputs, _ in _sides(tensor)]
    if tensor.layout.interleaved:
        return [slice(first, None, len(sizes)) for first in range(len(sizes))]
    return [slice(sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]
