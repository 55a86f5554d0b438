"""Weights that exist already, in their stored form: a checkpoint's, a run's frozen ones, and `model.init_from`'s."""

from flax.traverse_util import unflatten_dict
from jaxtyping import PyTree

from ..common.errors import RunError
from ..common.plugins import refuse_code_in
from ..configs.hub.init_from import describe, run_behind
from ..journal.folder import FROZEN, RunFolder
from ..models.definition import ModelDef
from ..models.hub.read import HubWeights
from ..models.lora import is_trained, merged
from ..models.sharded import ShardedModel
from ..models.trees import Params, TreePath, dotted, flat, overlaid, select
from ..runtime import hosts
from ..runtime.console import say
from ..sharding.layout import Layout
from ..sharding.placement import Placement, stored_shapes
from .arrays import finish_writing, read_checked, start_writing
from .checksums import Checksummer
from .info import FORMAT, CheckpointInfo, find_info


def saved_params(info: CheckpointInfo, model: ShardedModel) -> Params:
    like = {"params": stored_shapes(model.trained)}
    return read_checked(info.path, info.checksums, like, Checksummer(model.layout))["params"]


def read_frozen(folder: RunFolder, placements: PyTree[Placement], layout: Layout) -> Params:
    if not placements:
        return {}
    checksums = folder.checkpoint_record(FROZEN)["checksums"]
    return read_checked(
        folder.checkpoint_path(FROZEN), checksums, stored_shapes(placements), Checksummer(layout)
    )


def store_frozen(folder: RunFolder, weights: Params, layout: Layout) -> None:
    """Those that a run never changes are written once, and checked like a checkpoint."""
    path, checksums = folder.checkpoint_path(FROZEN), Checksummer(layout)(weights).by_name()
    try:
        if hosts.is_leader():
            folder.delete_checkpoint(FROZEN)
        hosts.barrier("cleared")
        start_writing(path, weights)()
        hosts.barrier("written")
        if hosts.is_leader():
            finish_writing(path)
            folder.commit_checkpoint(FROZEN, {"format": FORMAT, "checksums": checksums})
    except (OSError, ValueError) as error:
        raise RunError(
            f"Cannot save {path}: {error!s:.300}. Free some space, or check the storage."
        ) from error


def whole_model(info: CheckpointInfo, beside: ShardedModel) -> Params:
    """A checkpoint's model on another's devices, with any adapters merged in."""
    if info.config.model.family != beside.config.model.family:
        refuse_code_in(info.folder.path, info.config.model.family)
    model = ShardedModel(beside.config.model_copy(update={"model": info.config.model}), beside.layout)
    weights = saved_params(info, model)
    if not (lora := info.config.model.lora):
        return weights
    frozen = read_frozen(info.folder, model.definition.frozen(model.placements), model.layout)
    return model.jit(lambda weights: merged(weights, lora))(overlaid(frozen, weights))


def imported(model: ShardedModel, placements: PyTree[Placement]) -> Params:
    """Those of the weights that `model.init_from` has. A head for other classes is of no use."""
    config = model.config.model
    wanted = {path: like for path, like in flat(stored_shapes(placements)).items() if "adapter" not in path}
    if not (name := config.init_from) or not wanted:
        return {}
    keys, tokenizer = describe(name)
    same_classes = [*map(str, keys.get("labels", ()))] == list(getattr(config, "labels", ()))

    def useful(path: TreePath) -> bool:
        return same_classes or path[0] != "classifier"

    def fitting(weights: PyTree) -> PyTree:
        """A subclass of a family may lack some of them, or have them in other shapes."""
        own = {path: like.shape for path, like in flat(model.definition.shapes).items()}
        unused = [path for path, each in flat(weights).items() if own.get(path) != each.shape]
        if unused and (config.base or keys.get("base")):
            say(f"{config.family} has no use for these weights of {name}: {', '.join(map(dotted, unused))}.")
        return select(weights, lambda path: path in wanted and path not in unused and useful(path))

    if run_behind(name):
        found = fitting(whole_model(find_info(name), model))
    else:
        family = ModelDef(config.as_family().model_copy(update={"lora": None}))
        source = HubWeights(name, family, useful)
        found = source.read(unflatten_dict({path: wanted[path] for path in flat(fitting(family.shapes))}))
        if source.left_out:
            say(f"This task has no use for these tensors of {name}: {', '.join(source.left_out)}.")
        if not tokenizer and not config.fixed_length:
            say(f"{name} has no tokenizer.json, so data.tokenizer={model.config.data.tokenizer} is used.")
    if fresh := sorted(wanted.keys() - flat(found).keys(), key=dotted):
        stuck = " LoRA leaves them so." if config.lora and not all(map(is_trained, fresh)) else ""
        say(f"These weights start at random: {', '.join(map(dotted, fresh))}.{stuck}")
    return found
