"""The page's tables. A cell is plain text, which the template escapes, or a run, which it names."""

import datetime
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..endings import STATE_BY_LAST_EVENT
from ..lines import BENCHMARK
from ..rollouts import printable
from .incidents import incidents_of
from .runs import Run, spent_before
from .speed import rows_by_setup
from .target import Target

UNKNOWN = "\N{EN DASH}"
MOST_INCIDENTS = 200
_DECIDE_THE_LOSS = ("data.tokenizer", "data.eval", "data.seq_len", "task.name", "eval.batches", "eval.tokens")
_SHARE = re.compile(r"[\d.]+(e-\d+)?")

type Cells = list[str | Run]


class PageTable(NamedTuple):
    head: Sequence[str | Run]
    rows: list[Cells]
    notes: Sequence[str] = ()


def overview(runs: Sequence[Run]) -> PageTable:
    rewards = ("reward", "eval_reward") if any(run.last("reward") is not None for run in runs) else ()

    def cells(run: Run) -> Cells:
        state = (
            STATE_BY_LAST_EVENT.get(run.events[-1]["event"], "unfinished") if run.events else "not started"
        )
        return [
            run,
            state if len(run.steps) else f"{state}, no metrics yet",
            f"{run.last_step:,}",
            _number(run.last("tokens"), ",.0f"),
            *(_number(run.last(metric), ".4f") for metric in rewards),
            _number(run.metrics["loss"][-1] if len(run.steps) else None, ".4f"),
            _number(run.last("eval_loss"), ".4f"),
            _duration(run.seconds()[-1]) + _star(run, -1) if len(run.steps) else UNKNOWN,
            _dollars(run.last("cost_usd")),
            _number(energy := run.last("energy_kwh"), ",.0f" if (energy or 0) > 100 else ".3g", " kWh"),
            _number((run.goodput or {}).get("goodput"), ".0%"),
        ]

    head = ["Run", "State", "Step", "Tokens", "Loss", "Evaluation", "Time", "Cost", "Energy", "Goodput"]
    head[4:4] = ["Reward", "Held-out reward"] if rewards else []
    old = any(len(run.steps) and _star(run, 0) for run in runs)
    return PageTable(
        head, list(map(cells, runs)), (["* Time in steps only: no wall time was recorded."] if old else [])
    )


def benchmarks(runs: Sequence[Run]) -> PageTable:
    rows: list[Cells] = [
        [metric.removeprefix(BENCHMARK), *(_number(run.last(metric), ".5g") for run in runs)]
        for metric in dict.fromkeys(metric for run in runs for metric in run.benchmarks)
    ]
    return PageTable(["Task and metric", *runs], rows)


def completions(runs: Sequence[Run]) -> PageTable:
    rows: list[Cells] = [
        [run, f"{line['step']:,}", _number(each.get("reward"), ".4g")]
        + [printable(each[key], keep="\n\t") for key in ("prompt", "completion", "finish")]
        for run in runs
        for line in reversed(run.rollouts)
        for each in line["samples"]
    ]
    notes = [
        "With rewards, a step shows the best and the worst of one group. rollouts.jsonl has every logged step."
    ]
    return PageTable(["Run", "Step", "Reward", "Prompt", "Completion", "Finish"], rows, notes)


def to_target(runs: Sequence[Run], target: Target) -> PageTable:
    before = {run: spent_before(run) for run in runs}

    def cells(run: Run) -> Cells:
        seconds, dollars = before[run] or (0, 0)
        if (row := target.row_reached(run)) is None:
            losses = target.curves[run].y
            return [
                run,
                "not reached" + (f" (best {losses.min():.4f})" if len(losses) else ""),
                *[UNKNOWN] * 3,
            ]
        return [
            run,
            f"{run.steps[row]:,.0f}",
            _number(run.metrics["tokens"][row], ",.0f"),
            _duration(seconds + run.seconds()[row]) + _star(run, row),
            _dollars(dollars + run.metrics["cost_usd"][row]),
        ]

    notes = [
        "At the first evaluation with that loss or less."
        if target.by_evaluation
        else f"By the {target.window:,}-step mean of the training loss, as not every run has an evaluation."
    ]
    if any(len(run.steps) and run.last("cost_usd") is None for run in runs):
        notes.append("A cost needs a price: set log.usd_per_hour for chips that the catalogue lacks.")
    for run in runs:
        if run.first_step:
            counted = "include" if before[run] else "leave out, as its record is gone,"
            notes.append(
                f"The time and cost of {run.name} {counted} its parent's first {run.first_step:,} steps."
            )
    # The training loss, and a share that is held out, are both losses on the training data.
    on_train = not target.by_evaluation or any(
        _SHARE.fullmatch(run.config.get("data.eval", "")) for run in runs
    )
    deciding = (*_DECIDE_THE_LOSS, "data.train") if on_train else _DECIDE_THE_LOSS
    if differing := [key for key in _differing(runs) if key.startswith(deciding)]:
        notes.append(f"The runs differ in {', '.join(differing)}, so their losses may not compare.")
    return PageTable(["Run", "Step", "Tokens", "Time", "Cost"], list(map(cells, runs)), notes)


def against_plan(runs: Sequence[Run]) -> PageTable:
    rows: list[Cells] = []
    for run in runs:
        for (devices, mesh, planned), done in rows_by_setup(run).items():
            measured = float(np.median(run.metrics["step_seconds"][done]))
            where = f"{devices} ({mesh})" if mesh else devices
            share = _number(planned and planned / measured, ".0%")
            rows.append(
                [run, where, _duration(planned) if planned else "no plan", _duration(measured), share]
            )
    notes = ["The measured time of a step is the median."]
    if any(row[2] == "no plan" for row in rows):
        notes.append("There is no plan for devices that the planner does not know, such as CPUs.")
    return PageTable(["Run", "Devices", "Planned", "Measured", "Of planned speed"], rows, notes)


def goodput(runs: Sequence[Run]) -> PageTable:
    by_run = {run: run.goodput for run in runs if run.goodput}
    parts = list(dict.fromkeys(part for each in by_run.values() for part in each["seconds"]))
    rows: list[Cells] = [
        [run, *(_duration(each["seconds"].get(part)) for part in parts), str(each["restarts"])]
        for run, each in by_run.items()
    ]
    notes = [f"{run.name} has no goodput.json yet." for run in runs if not run.goodput]
    return PageTable(["Run", *parts, "restarts"], rows, notes)


def incidents(runs: Sequence[Run]) -> PageTable:
    rows: list[Cells] = []
    notes = []
    for run in runs:
        found = incidents_of(run)
        for time, step, kind, text in found[-MOST_INCIDENTS:]:
            when = datetime.datetime.fromtimestamp(time, datetime.UTC)
            rows.append([run, f"{when:%Y-%m-%d %H:%M:%S}", f"{step:,}", kind, text])
        if len(found) > MOST_INCIDENTS:
            notes.append(f"{run.name}: the last {MOST_INCIDENTS} of {len(found):,}. See its events.jsonl.")
    return PageTable(
        ["Run", "Recorded (UTC)", "Step", "Kind", "What happened"], rows, notes if rows else ["None."]
    )


def profiles(runs: Sequence[Run]) -> PageTable:
    rows: list[Cells] = [
        [run, f"{event['first']:,} to {event['last']:,}"]
        + [str(event.get(key) or UNKNOWN) for key in ("bound", "advice", "path")]
        for run in runs
        for event in run.events
        if event["event"] == "profile"
    ]
    return PageTable(["Run", "Steps", "Bound by", "Advice", "Trace"], rows)


def differences(runs: Sequence[Run]) -> PageTable:
    table = _of_keys(runs, _differing(runs))
    return table if table.rows else table._replace(notes=["They differ in nothing but run.dir."])


def configs(runs: Sequence[Run]) -> PageTable:
    return _of_keys(runs, _keys(runs))


def _of_keys(runs: Sequence[Run], keys: list[str]) -> PageTable:
    return PageTable(["Key", *runs], [[key, *(run.config.get(key, UNKNOWN) for run in runs)] for key in keys])


def _keys(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.config if key != "run.dir"))


def _differing(runs: Sequence[Run]) -> list[str]:
    return [key for key in _keys(runs) if len({run.config.get(key, "null") for run in runs}) > 1]


def _star(run: Run, row: int) -> str:
    return " *" if np.isnan(run.metrics["elapsed_seconds"][row]) else ""


def _number(value: float | None, form: str, unit: str = "") -> str:
    return UNKNOWN if value is None or np.isnan(value) else f"{value:{form}}{unit}"


def _dollars(value: float | None) -> str:
    if value is None or np.isnan(value):
        return UNKNOWN
    return f"${value:.4f}" if 0 < value < 1 else f"${value:,.2f}"


def _duration(seconds: float | None) -> str:
    if seconds is None or np.isnan(seconds):
        return UNKNOWN
    if 0 < seconds < 1:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 100:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
