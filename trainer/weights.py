"""Weights that exist already: a checkpoint's, or those of `model.init_from`. All in their stored form."""

from jaxtyping import PyTree

from ..configs import RunConfig
from ..configs.init_from import describe, run_behind
from ..models.blueprint import Blueprint, Params, dotted, flat, overlaid, select
from ..models.hub.read import HubWeights
from ..models.lora import merged
from .checkpoint.arrays import read_checked
from .checkpoint.frozen import read_frozen
from .checkpoint.record import Saved, find_saved
from .placement import Place, stored_form
from .program import Program
from .progress import say


def saved_params(saved: Saved, program: Program) -> Params:
    like = {"params": program.stored.params}
    return read_checked(saved.path, saved.checksums, like, program.forms.audit)["params"]


def whole_model(saved: Saved, beside: Program) -> Params:
    """With any adapters merged in."""
    program = Program(_as_plain_task(saved.config, beside.config), beside.layout)
    weights, lora = (
        overlaid(read_frozen(saved.folder, program), saved_params(saved, program)),
        saved.config.model.lora,
    )
    return program.jit(lambda weights: merged(weights, lora))(weights) if lora else weights


def imported(program: Program, places: PyTree[Place]) -> Params:
    """Those of the weights that `model.init_from` has. A head for other classes is of no use."""
    model, like = program.config.model, stored_form(places)
    wanted = {path for path in flat(like) if "adapter" not in path}
    if not (name := model.init_from) or not wanted:
        return {}
    shape, tokenizer = describe(name)
    same_classes = [*map(str, shape.get("labels", ()))] == list(getattr(model, "labels", ()))

    def useful(path: tuple) -> bool:
        return same_classes or path[0] != "classifier"

    if run_behind(name):
        found = select(whole_model(find_saved(name), program), lambda path: path in wanted and useful(path))
    else:
        source = HubWeights(name, Blueprint(model.model_copy(update={"lora": None})), useful)
        found = source.read(like)
        if source.left_out:
            say(f"This task has no use for these tensors of {name}: {', '.join(source.left_out)}.")
        if not tokenizer and not model.fixed_length:
            say(f"{name} has no tokenizer.json, so data.tokenizer={program.config.data.tokenizer} is used.")
    if fresh := sorted(map(dotted, wanted - flat(found).keys())):
        say(f"These weights start at random: {', '.join(fresh)}.")
    return found


def _as_plain_task(theirs: RunConfig, ours: RunConfig) -> RunConfig:
    """Their model on our devices, without needing their task's module or its reference."""
    task = ours.task.model_copy(update={"name": theirs.model.tasks[0]})
    return ours.model_copy(update={"model": theirs.model, "task": task})
