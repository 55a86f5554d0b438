"""Where each run of a grid stands, from its own folder, and whether it can go on. It needs no JAX."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...common.errors import Diverged, InputError, OutOfMemory
from ...configs.sweeps import Grid, Point
from ...configs.sweeps.grid import blaming
from ...journal import RunFolder
from ...journal.sweep import Result, State, check_may_sweep, final
from ..plan import RunPlan, plan_run
from ..record import changed_keys

FAILURES: dict[str, State] = {Diverged.__name__: "diverged", OutOfMemory.__name__: "out of memory"}
# These may change under runs that have begun: they leave the losses as they are, or `plan_run` sees to them.
_FREE = (
    *("run.", "mesh", "step.", "checkpoint.", "recovery.", "log.", "eval."),
    *("data.train", "data.tokenizer", "data.chat_template", "data.cache", "model.init_from"),
)
_NOT_FREE = ("run.seed", "step.precision", "eval.batches", "eval.tokens")


class Standing(NamedTuple):
    result: Result
    crashing: bool
    """It died before its first save, or twice since its last."""
    epochs: float
    extended: bool
    """It keeps the schedule of a first start with another length."""


def survey(grid: Grid) -> list[Standing]:
    """Also tokenises what the runs will read, so that none is refused after others have trained."""
    check_may_sweep(RunFolder(grid.dir))
    return [_standing(point) for point in grid.points]


def result_of(point: Point, state: State, cause: str | None = None) -> Result:
    folder = RunFolder(point.config.run.dir)
    rows = folder.metrics() if state == "finished" else []
    loss, rollbacks = final(rows, "loss"), sum(event["event"] == "rollback" for event in folder.events())
    if rows and loss is None:
        state, cause = "diverged", "Its last loss is not finite."
    figures = {"loss": loss, "reward": final(rows, "reward"), "rollbacks": rollbacks}
    return Result(name=point.name, overrides=point.overrides, state=state, cause=cause, **figures)


def _standing(point: Point) -> Standing:
    with blaming(point.overrides):
        plan = plan_run(point.config)
        changes = [*_changes(plan)]
    events, steps = plan.folder.events(), plan.config.run.steps
    last = events[-1] if events else {}
    # A sweep's checkpoints take room, and may have been deleted.
    if steps in plan.kept or (last.get("event"), last.get("step")) == ("end", steps):
        result = result_of(point, "finished")
    elif last.get("kind") in FAILURES and not changes:
        result = result_of(point, FAILURES[last["kind"]], last["error"])
    else:
        result = Result(name=point.name, overrides=point.overrides)
    unsaved = itertools.takewhile(lambda name: name != "save", (each["event"] for each in reversed(events)))
    crashing = [*unsaved].count("start") > 1 if plan.kept else plan.folder.holds_run()
    extended = plan.config.optimizer.decay_steps != (point.config.optimizer.decay_steps or steps)
    return Standing(result, crashing, max(plan.length.epochs.values(), default=0), extended)


def _changes(plan: RunPlan) -> Iterator[str]:
    """Refuses those that would rank runs of different configs as if only the grid's values told them apart."""
    if not plan.folder.holds_run():
        return
    then, now = plan.folder.config(), plan.config
    for key, (old, new) in changed_keys(then, now).items():
        matters = key in _NOT_FREE or not key.startswith(_FREE)
        if (
            key.endswith(("decay_steps", "warmup_steps"))
            and not plan.kept
            and then.run.steps != now.run.steps
        ):
            matters = False  # It begins again, and its schedule with it.
        if matters and (plan.kept or plan.folder.metrics()):
            raise InputError(
                f"{plan.folder.path} was trained with {key}={old!s:.200}, not {new!s:.200}. "
                "Undo that, or start a new sweep with another run.dir."
            )
        yield key
