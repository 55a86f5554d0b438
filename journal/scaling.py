"""The points of a scaling law, from runs, sweeps and files. Only runs whose losses measure the same thing are mixed."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from ..common.errors import InputError, reading
from ..common.paths import Path, as_path
from ..common.run_files import BEFORE_THE_START, OF_A_RUN, OF_A_SWEEP, holds_a_run
from ..common.storage import children
from ..configs import RunConfig
from ..configs.data import Source
from ..configs.families import CustomConfig
from ..corpus import load_saved_tokenizer
from ..planner.counts import parameters
from ..planner.scaling.files import read_points
from ..planner.scaling.fit import Fit, Point, listed
from .folder import RunFolder
from .lines import Row
from .sweep import final, read_sweep

_SAME_TOKENS = 0.01  # Runs of unlike batches end on whole steps, a little apart.
_REPEATED = 1.01  # Epochs.
_BLOWN_UP = 1.2  # Times the first loss.


@dataclass(frozen=True, eq=False)
class _Run:
    point: Point
    config: RunConfig
    start: Row
    """The event."""
    tokenizer: str
    evaluated: bool
    rolled_back: bool


def fit_to(paths: Sequence[str]) -> Fit:
    points, notes, folders = [], [], {}
    for path in dict.fromkeys(map(as_path, paths)):
        with reading(path):
            if not path.exists():
                raise InputError(f"{path} does not exist. Name run folders, a sweep's folder or a CSV file.")
            if path.name in (*OF_A_SWEEP, *OF_A_RUN, *BEFORE_THE_START) and read_sweep(path.parent):
                continue  # `SWEEP/*` names these too.
            if path.is_dir():
                folders |= dict.fromkeys(_folders_in(path) or [path])
            else:
                read, remarks = read_points(path)
                points, notes = points + read, notes + remarks
    if points and folders:
        notes.append("A file does not say how its losses were measured. Check that it was as in the runs.")
    of_runs, remarks = _points_of([*folders])
    return Fit(points + of_runs, notes + remarks)


def _points_of(folders: list[Path]) -> tuple[list[Point], list[str]]:
    runs, left_out, names = [], defaultdict(list), Counter(folder.name for folder in folders)
    for folder in folders:
        name = folder.name if names[folder.name] == 1 else str(folder)
        with reading(folder):
            found = _read(RunFolder(folder), name)
        if isinstance(found, str):
            left_out[found].append(name)
        else:
            runs.append(found)
    _check_comparable(runs)
    best = _best_of_each(runs)
    notes = [f"Left out, as {reason}: {', '.join(each)}." for reason, each in left_out.items()]
    if beaten := [run.point.name for run in runs if run not in best]:
        notes.append(f"Left out, as a run of the same size and tokens did better: {listed(beaten)}.")
    return [run.point for run in best], [*notes, *_doubts(best)]


def _folders_in(path: Path) -> list[Path]:
    if holds_a_run(path):
        return [path]
    # A sweep's runs that never started are named too.
    found = [path / run.name for run in sweep.runs] if (sweep := read_sweep(path)) else []
    for each in children(path):
        if each.is_dir() and (holds_a_run(each) or read_sweep(each)):
            found += _folders_in(each)
    return found


def _read(folder: RunFolder, name: str) -> _Run | str:
    """Or why it is no point."""
    events = folder.events()
    if not (folder.holds_run() and (starts := [event for event in events if event["event"] == "start"])):
        return "no run has started there"
    config, rows, start = folder.config(), folder.metrics(), starts[-1]
    evaluated = [row for row in rows if "eval_loss" in row]
    if not rows or (evaluated or rows)[-1]["step"] < config.run.steps:
        return "diverged or failed" if events[-1]["event"] == "fault" else "unfinished"
    if config.run.steps < (config.optimizer.decay_steps or 0) and config.optimizer.schedule != "constant":
        return "ended before optimizer.decay_steps"
    if config.model.init_from:
        return "begun from trained weights, whose tokens are unknown"
    if config.task.on_policy:
        return "trained on their own samples"
    loss, first = final(rows, "loss"), rows[0].get("loss") or math.inf
    # A branch may well end above the loss that it began with.
    if not loss or not 0 < loss < (math.inf if starts[0]["step"] else _BLOWN_UP * first):
        return "diverged or failed"
    if "parameters" not in start and isinstance(config.model, CustomConfig):
        return "their parameters were not recorded"
    size = start.get("parameters") or parameters(config.model)
    return _Run(
        Point(name, size, config.data.tokens_until(config.run.steps), loss),
        config,
        start,
        start.get("tokenizer_digest") or load_saved_tokenizer(folder.path).fingerprint,
        bool(evaluated),
        any(event["event"] == "rollback" for event in events),
    )


def _check_comparable(runs: list[_Run]) -> None:
    recorded = [run for run in runs if "eval_digests" in run.start]
    way_out = "Their losses cannot be compared, so name one group alone."
    for what, groups in {
        "tokenizers": _groups(runs, lambda run: run.tokenizer),
        "tasks": _groups(runs, lambda run: run.config.task.name),
        "evaluation sets": _groups(runs, lambda run: run.evaluated)
        or _groups(recorded, lambda run: (*sorted(run.start["eval_digests"].values()),))
        or (len(recorded) < len(runs) and _groups(runs, _stated_sets)),
        "training data, and no evaluation set": not any(run.evaluated for run in runs)
        and _groups(runs, _stated_training),
    }.items():
        if groups:
            raise InputError(f"The runs have different {what}: {groups}. {way_out}")


def _best_of_each(runs: list[_Run]) -> list[_Run]:
    best: list[_Run] = []
    for run in sorted(runs, key=lambda run: run.point.loss):
        same_size = (other.point for other in best if other.point.parameters == run.point.parameters)
        if not any(math.isclose(x.tokens, run.point.tokens, rel_tol=_SAME_TOKENS) for x in same_size):
            best.append(run)
    return best


def _doubts(runs: list[_Run]) -> Iterator[str]:
    epochs = {run.point.name: max(run.start.get("epochs", {}).values(), default=0) for run in runs}
    if repeated := [f"{name} ({n:.3g} epochs)" for name, n in epochs.items() if n > _REPEATED]:
        yield f"These runs repeated their data, and the law takes every token to be new: {', '.join(repeated)}."
    if unsteady := [run.point.name for run in runs if run.rolled_back]:
        yield f"These runs were rolled back on the way, so their rate may be too high: {listed(unsteady)}."
    if runs and not runs[0].evaluated:
        yield "The runs have no data.eval, so each counts with its last steps' training loss, which is noisier."
    elif older := [run.point.name for run in runs if "eval_digests" not in run.start]:
        yield f"These runs recorded no digest of their evaluation sets, so paths were compared: {listed(older)}."
    for what, groups in {
        "data.seq_len": _groups(runs, lambda run: run.config.data.seq_len),
        "data.train": _groups(runs, _stated_training),
        "model.family": _groups(runs, lambda run: run.config.model.family),
        "optimizer.name": _groups(runs, lambda run: run.config.optimizer.name),
    }.items():
        if groups:
            yield f"One law describes one recipe, but the runs differ in {what}: {groups}."


def _groups(runs: list[_Run], key: Callable[[_Run], Hashable]) -> str:
    """Their names by `key`, or nothing if all agree."""
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run.point.name)
    return " against ".join(map(listed, groups.values())) if len(groups) > 1 else ""


def _stated_sets(run: _Run) -> Hashable:
    data = run.config.data
    return (
        data.held_out,
        run.config.eval_tokens,
        _paths(data.train_sources if data.held_out else data.eval_sources),
    )


def _stated_training(run: _Run) -> Hashable:
    return _paths(run.config.data.train_sources)


def _paths(sources: Sequence[Source]) -> Hashable:
    return frozenset(source.model_dump_json(exclude={"name", "weight"}) for source in sources)
