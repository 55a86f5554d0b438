"""A sweep's page: its ranking, and the loss against each of its keys."""

import itertools
from collections import defaultdict
from statistics import median
from typing import Any

import plotly.graph_objects as go

from ...common.paths import Path
from ...configs.sweeps.grid import as_text, describe
from ..sweep import Result, Sweep, are_numbers
from .charts import COLOURS, Charts, colours_of, new_figure, plain
from .page import render_page, write_page
from .runs import read_runs
from .tables import PageTable
from .target import choose_target

_MOST_LINES = 12


def write_sweep_report(sweep: Sweep, path: Path) -> None:
    table, ranked = sweep.table(), sweep.ranked()
    best = read_runs(
        [str(path.parent / run.name) for run in ranked if run.state == "finished"][: len(COLOURS)]
    )
    page = render_page(
        "sweep.html",
        name=path.parent.name,
        measure=sweep.measure,
        ranking=PageTable(table.header, [[*row] for row in table.rows], [*sweep.warnings()]),
        against={key: against(sweep, key) for key in sweep.keys},
        charts=Charts(best, choose_target(best, None)) if best else None,
        colours=colours_of(best),
        failures=PageTable(["run", "why"], [[run.name, run.cause] for run in ranked if run.cause]),
    )
    write_page(path, page)


def against(sweep: Sweep, key: str) -> go.Figure:
    """A line for each setting of the other keys, the best first. A run that was given up is a cross at the top."""
    figure, values = new_figure(plain(key)), [run.overrides[key] for run in sweep.runs]
    numeric = are_numbers(values)
    order = sorted(values) if numeric else values

    def x_of(run: Result) -> Any:
        return run.overrides[key] if numeric else plain(as_text(run.overrides[key]))

    lines: dict[str, list[Result]] = defaultdict(list)
    for run in sweep.ranked():
        lines[describe({other: value for other, value in run.overrides.items() if other != key})].append(run)
    if not (scores := [score for run in sweep.runs if (score := getattr(run, sweep.measure)) is not None]):
        return figure
    for n, ((name, runs), colour) in enumerate(zip(lines.items(), itertools.cycle(COLOURS))):
        runs.sort(key=lambda run: order.index(run.overrides[key]))
        figure.add_scatter(
            x=[*map(x_of, runs)],
            y=[getattr(run, sweep.measure) for run in runs],
            name=plain(name or sweep.measure),
            mode="lines+markers",
            line_color=colour,
            showlegend=bool(name) and n < _MOST_LINES,
            hovertext=[run.name for run in runs],
        )
    # One run that ended far too high would flatten all the others.
    low, high = min(scores), max(scores)
    top = min(high, low + 6 * (median(scores) - low) + abs(low)) if sweep.measure == "loss" else high
    lost = [run for run in sweep.runs if run.cause or (getattr(run, sweep.measure) or top) > top]
    if lost:
        figure.add_scatter(
            x=[*map(x_of, lost)],
            y=[top] * len(lost),
            name="given up, or off the chart",
            mode="markers",
            marker={"symbol": "x", "size": 10, "color": "#dc2626"},
            hovertext=[f"{run.name}: {run.state if run.cause else run.loss}" for run in lost],
            hoverinfo="text",
        )
    if top < high:
        figure.update_yaxes(range=[low - (top - low) / 20, top + (top - low) / 20])
    if not numeric:
        return figure.update_xaxes(type="category", hoverformat="")
    wide = 0 < 4 * min(values) <= max(values)
    ticks = sorted(set(values))
    return figure.update_xaxes(
        type="log" if wide else "linear", tickvals=ticks, ticktext=[*map(as_text, ticks)]
    )
