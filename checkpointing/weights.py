"""Weights that exist already, in their stored form: a checkpoint's, and `model.init_from`'s."""

import functools
from collections.abc import Callable, Collection, Iterable

import jax
from flax.traverse_util import unflatten_dict
from jaxtyping import Array, Key, PyTree

from ..common.errors import InputError
from ..common.plugins import refuse_code_in
from ..configs.hub.init_from import describe, run_behind
from ..configs.hub.peft import find_adapter
from ..configs.model import ModelConfig
from ..models.definition import ModelDef
from ..models.hub.peft import AdapterWeights
from ..models.hub.read import HubWeights
from ..models.layers.narrow import widened
from ..models.lora import adapter_change, adapter_of, is_trained
from ..models.narrowing import Narrowing, at, by_stack, from_files, random_layers, under
from ..models.sharded import OTHERS, ShardedModel
from ..models.trees import Params, TreePath, dotted, flat, overlaid, select
from ..runtime.console import say
from ..sharding.placement import Placement, shardings, stored_shapes
from .adapters import first_adapters, why_merged
from .arrays import read_checked
from .checksums import Checksummer
from .frozen import read_frozen
from .info import CheckpointInfo, find_info


def saved_params(info: CheckpointInfo, model: ShardedModel) -> Params:
    like = {info.weights: stored_shapes(model.trained)}
    return read_checked(info.path, info.checksums, like, Checksummer(model.layout))[info.weights]


class RunWeights:
    """A checkpoint's model on another's devices, in float32 and with any adapters merged in."""

    def __init__(self, info: CheckpointInfo, beside: ShardedModel) -> None:
        if info.config.model.family != beside.config.model.family:
            refuse_code_in(info.folder.path, info.config.model.family)
        self._info, self._model = info, beside.beside(info.config.model)
        self.shapes = select(self._model.definition.shapes, lambda path: "adapter" not in path)

    def read(self, paths: Collection[TreePath]) -> Params:
        held = self._held(paths)
        if not self._info.config.model.lora:
            return held
        adapters = select(held, lambda path: "adapter" in path)
        merge = self._model.jit(
            lambda base, adapters: self._merged(paths, overlaid(base, adapters)),
            donate_argnums=() if self._model.definition.narrow else 0,
        )
        return unflatten_dict(merge(select(held, lambda path: "adapter" not in path), adapters))

    def layers(self, path: TreePath) -> Callable[[int], dict[TreePath, Array]]:
        """For `Narrowing`. A checkpoint is stored and checked by whole stacks, so this holds one as it is stored."""

        def layer(held: Params, place: int) -> dict[TreePath, Array]:
            if self._model.definition.layers_of(path):
                held = jax.tree.map(lambda stack: jax.lax.dynamic_index_in_dim(stack, place), held)
            return self._merged([path], held)

        return functools.partial(self._model.jit(layer), self._held([path]))

    def _held(self, paths: Collection[TreePath]) -> Params:
        info, model, roots = self._info, self._model, {*paths, *map(adapter_of, paths)}
        trained, frozen = (under(each, roots) for each in (model.trained, model.frozen()))
        like, checksummer = {"params": stored_shapes(trained)}, Checksummer(model.layout)
        params = read_checked(info.path, info.checksums, like, checksummer)["params"] if trained else {}
        return overlaid(read_frozen(info.folder, frozen, model.layout), params)

    def _merged(self, paths: Iterable[TreePath], held: Params) -> dict[TreePath, Array]:
        shapes, lora = flat(self.shapes), self._info.config.model.lora

        def merged(path: TreePath) -> Array:
            weight, adapter = at(held, path), at(held, adapter_of(path))
            weight = (
                widened(weight, shapes[path].shape[-1]) if path in self._model.definition.narrow else weight
            )
            return weight + adapter_change(path, adapter, lora) if lora and adapter else weight

        return {path: merged(path) for path in paths}


def whole_model(info: CheckpointInfo, beside: ShardedModel) -> Params:
    source = RunWeights(info, beside)
    return source.read(flat(source.shapes))


def without_adapters(config: ModelConfig) -> ModelDef:
    """The model as Transformers has it."""
    return ModelDef(config.as_family().model_copy(update={"lora": None}))


def first_frozen(
    model: ShardedModel, placements: PyTree[Placement], key: Callable[[], Key[Array, ""]]
) -> Params:
    """What a new run freezes, each array made once and in its own type. Random wherever no source has it."""
    definition, own = model.definition, select(placements, lambda path: path[0] != OTHERS)
    found = imported(model, own)
    fresh = [path for path in _weights_in(own, definition) if at(found, path) is None]
    for paths in by_stack(definition, (path for path in fresh if path in definition.narrow)):
        found = overlaid(found, Narrowing(model, paths)(random_layers(model, paths, key)))
    if exact := under(own, {*fresh} - definition.narrow.keys()):
        initialise = model.jit(
            lambda: under(definition.initialise(key()), flat(exact)),
            out_shardings=shardings(stored_shapes(exact)),
        )
        found = overlaid(found, initialise())
    return found | other_weights(model)


def other_weights(model: ShardedModel) -> Params:
    """Of `model.others`, from their sources."""
    found = {name: imported(other, other.placements) for name, other in model.others.items()}
    for name, other in model.others.items():
        if absent := flat(other.placements).keys() - flat(found[name]).keys():
            raise InputError(
                f"The {name}, {other.config.model.init_from}, has no {min(map(dotted, absent))}. Choose another."
            )
    return {OTHERS: found} if found else {}


def imported(model: ShardedModel, placements: PyTree[Placement]) -> Params:
    """Those of the weights that `model.init_from` has. A head for other classes is of no use."""
    config, definition = model.config.model, model.definition
    wanted = {path for path in _weights_in(placements, definition) if "adapter" not in path}
    if not (name := config.init_from) or not placements:
        return {}
    peft = None if run_behind(name) else find_adapter(name)
    adapter = peft and AdapterWeights(peft, without_adapters(config))
    reason = adapter and why_merged(adapter, model.config, definition)
    begun = first_adapters(adapter, definition, stored_shapes(placements)) if adapter and not reason else {}
    if not wanted:
        return begun
    keys, tokenizer = describe(name)
    same_classes = [*map(str, keys.get("labels", ()))] == list(getattr(config, "labels", ()))
    if head := adapter and adapter.replaced.get("classifier.weight"):  # PEFT stores no names for its classes.
        same_classes = head.shape[0] == len(getattr(config, "labels", ()))

    def useful(path: TreePath) -> bool:
        return same_classes or path[0] != "classifier"

    def fitting(shapes: PyTree) -> tuple[list[TreePath], list[TreePath]]:
        """The exact and the narrow. A subclass of a family may lack some of them, or have them in other shapes."""
        own = {path: like.shape for path, like in flat(definition.shapes).items()}
        unused = [path for path, each in flat(shapes).items() if own.get(path) != each.shape]
        if unused and (config.base or keys.get("base")):
            say(f"{config.family} has no use for these weights of {name}: {', '.join(map(dotted, unused))}.")
        paths = [path for path in flat(shapes) if path in wanted and path not in unused and useful(path)]
        return [p for p in paths if p not in definition.narrow], [p for p in paths if p in definition.narrow]

    if run_behind(name):
        run = RunWeights(info := find_info(name), model)
        exact, narrow = fitting(run.shapes)
        found = run.read(exact)
        # Rounding to the nearest level would undo that run's adapters.
        on_levels = bool(lora := info.config.model.lora) and lora.base == definition.storage
        # The largest first, while there is the most room.
        for path in sorted(narrow, key=lambda path: -at(run.shapes, path).size):
            found = overlaid(found, Narrowing(model, [path], at_random=on_levels)(run.layers(path)))
        if narrow and info.config.model.lora and definition.storage != "bf16":
            say(
                f"The adapters of {name} are merged and then rounded to {definition.storage}, "
                "which keeps their changes on average but adds noise. bf16 adds far less."
            )
    else:
        family = without_adapters(config)
        files, (exact, narrow) = HubWeights(name, family, useful, merged=bool(reason)), fitting(family.shapes)
        found = overlaid(begun, files.read(stored_shapes(under(placements, exact))))
        if peft and not all(map(is_trained, wanted)):
            fate = f"is merged into {peft.base}" if reason else f"is trained further, on {peft.base}"
            why = f", as {reason}, and the run's adapters start at zero" if reason and config.lora else ""
            lost = f" {definition.storage} rounds its smaller changes away." if reason and narrow else ""
            say(f"The adapter {name} {fate}{why}.{lost}")
        for paths in by_stack(definition, (path for path in narrow if path in files.stacked)):
            narrowing = Narrowing(model, paths)
            found = overlaid(found, narrowing(functools.partial(from_files, files, narrowing.layer_shapes)))
        if files.left_out:
            say(f"This task has no use for these tensors of {name}: {', '.join(files.left_out)}.")
        if not tokenizer and not config.fixed_length:
            say(f"{name} has no tokenizer.json, so data.tokenizer={model.config.data.tokenizer} is used.")
    if fresh := sorted((path for path in wanted if at(found, path) is None), key=dotted):
        stuck = " LoRA leaves them so." if config.lora and not all(map(is_trained, fresh)) else ""
        say(f"These weights start at random: {', '.join(map(dotted, fresh))}.{stuck}")
    return found


def _weights_in(held: PyTree, definition: ModelDef) -> list[TreePath]:
    return [path for path in flat(definition.shapes) if at(held, path) is not None]
