"""The page's Plotly figures. Plotly reads tags in names and labels, so users' text passes through `plain`."""

import html
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from ..lines import BENCHMARK
from .columns import EVAL_SET, REWARD
from .curves import BUCKETS, Array, Curve
from .incidents import incidents_of
from .runs import Run
from .speed import rows_by_setup
from .target import Target

COLOURS = ("#2563eb", "#e08a00", "#059669", "#9333ea", "#0891b2", "#be5985", "#65751b", "#475569")
_DASHES = ("dot", "dashdot", "longdash")
RED, _INK, _GRID = "#dc2626", "#334155", "#e9edf2"
_MARKS = {
    "restart": {"symbol": "circle-open", "size": 15, "color": _INK, "line_width": 1.5},
    # Plotly's hover prefers the line under a mark larger than 6, so the outline makes up the size.
    "fault": {"symbol": "circle", "size": 6, "color": RED, "line_color": RED, "line_width": 2},
    "not finite": {"symbol": "diamond-open", "size": 8, "color": RED},
}
_PARTS = {
    **{"steps": "#10a37a", "startup": "#94a3b8", "compile": "#64748b", "save": "#60a5fa", "data": "#f5c04a"},
    **{"eval": "#a78bfa", "checks": "#67d4e4", "redone": "#f9883c", "downtime": RED},
}
_FURTHER = {
    "lr": ("Learning rate", ".3~g"),
    "mfu": ("Model FLOPs utilisation", ".1~%"),
    "memory_gib": ("Memory, GiB", ".3~f"),
    "data_wait_seconds": ("Wait for data, seconds a step", ".3~g"),
    "gpu_utilisation": ("GPU utilisation", ".1~%"),
    "gpu_watts": ("GPU power, watts", ",.0f"),
}
_OF_COMPLETIONS = {
    "completion_length": "Completion length, tokens",
    "entropy": "Entropy, nats a token",
    "kl": "KL divergence, nats a token",
}
_MOST_BENCHMARKS = 12
_MOST_IN_A_LABEL = 4
_MOST_LARGE_MARKS = 10


def colours_of(runs: Sequence[Run]) -> dict[Run, str]:
    return dict(zip(runs, itertools.cycle(COLOURS)))


class Charts:
    def __init__(self, runs: Sequence[Run], target: Target) -> None:
        self._runs, self._target, self._colours = runs, target, colours_of(runs)
        self._incidents = {run: _labels(run) for run in runs}

    def loss(self) -> go.Figure:
        return self._smoothed("loss")

    def reward(self) -> go.Figure:
        figure = self._smoothed("reward")
        for run in self._runs:
            self._line(figure, run, run.curve("eval_reward"), ", held out", dots=True, line_dash="dash")
            functions = [metric for metric in run.metrics if metric.startswith(REWARD)]
            for metric, dash in zip(functions, itertools.cycle(_DASHES)):
                mean, suffix = run.curve(metric).smoothed(self._target.window), metric.removeprefix(REWARD)
                self._line(figure, run, mean, f": {suffix}", line_dash=dash, line_width=1.2)
        return figure

    def of_completions(self) -> dict[str, go.Figure]:
        figures = {title: self._of_metric(metric) for metric, title in _OF_COMPLETIONS.items()}
        return {title: figure for title, figure in figures.items() if figure.data}

    def benchmarks(self) -> dict[str, go.Figure]:
        metrics = [*dict.fromkeys(metric for run in self._runs for metric in run.benchmarks)]
        return {x.removeprefix(BENCHMARK): self._of_metric(x, dots=True) for x in metrics[:_MOST_BENCHMARKS]}

    def evaluation(self) -> go.Figure:
        figure = self._of_metric("eval_loss", dots=True)
        for run in self._runs:
            sets = [metric for metric in run.metrics if metric.startswith(EVAL_SET)]
            for metric, dash in zip(sets, itertools.cycle(_DASHES)):
                suffix = f": {metric.removeprefix(EVAL_SET)}"
                self._line(figure, run, run.curve(metric), suffix, line_dash=dash, line_width=1.2)
        return figure

    def gradient_norm(self) -> go.Figure:
        return self._of_metric("grad_norm").update_yaxes(type="log", nticks=4, minorloglabels="complete")

    def speed(self) -> go.Figure:
        figure = self._of_metric("tokens_per_s").update_yaxes(rangemode="tozero")
        for run in self._runs:
            tokens = run.metrics["tokens_per_s"] * run.metrics["step_seconds"]
            planned = np.full(len(run.steps), np.nan)
            for setup, rows in rows_by_setup(run).items():
                planned[rows] = tokens[rows] / (setup.planned_seconds or np.nan)
            if np.isfinite(planned).any():
                self._line(figure, run, Curve(run.steps, planned), ", planned", line_dash="dash")
        return figure

    def loss_by_time(self) -> go.Figure:
        seconds = {run: run.seconds() for run in self._runs}
        longest = max(each.max(initial=0) for each in seconds.values())
        unit, size = (
            ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 300 else ("seconds", 1)
        )
        return self._loss_by(unit, {run: each / size for run, each in seconds.items()})

    def loss_by_cost(self) -> go.Figure:
        return self._loss_by("US dollars", {run: run.metrics["cost_usd"] for run in self._runs})

    def goodput(self) -> go.Figure:
        by_run = {run: run.goodput["seconds"] for run in self._runs if run.goodput}
        figure, names = new_figure(""), [plain(run.name) for run in by_run]
        for part in dict.fromkeys(part for seconds in by_run.values() for part in seconds):
            shares = [seconds.get(part, 0) / (sum(seconds.values()) or 1) for seconds in by_run.values()]
            figure.add_bar(
                x=shares, y=names, name=plain(part), orientation="h", marker_color=_PARTS.get(part)
            )
        figure.update_layout(barmode="stack", height=70 + 34 * len(by_run), legend_traceorder="normal")
        figure.update_xaxes(range=[0, 1], tickformat=".0%", hoverformat=".1%")
        return figure.update_yaxes(type="category", autorange="reversed")

    def further(self) -> dict[str, go.Figure]:
        figures = {
            title: self._of_metric(metric).update_yaxes(tickformat=form, rangemode="tozero")
            for metric, (title, form) in _FURTHER.items()
        }
        return {title: figure for title, figure in figures.items() if figure.data}

    def _smoothed(self, metric: str) -> go.Figure:
        figure = new_figure()
        for run in self._runs:
            raw = run.curve(metric)
            self._line(figure, run, raw, opacity=0.3, showlegend=False, line_width=1)
            self._line(figure, run, mean := raw.smoothed(self._target.window))
            self._mark_incidents(figure, run, mean)
            skipped = run.steps[np.isnan(run.metrics["loss"] + run.metrics["grad_norm"])]
            steps = Curve(skipped, skipped).thinned().x
            _mark(figure, "not finite", mean, steps, [plain(f"{run.name}: not finite")] * len(steps))
        return figure

    def _of_metric(self, metric: str, dots: bool = False) -> go.Figure:
        figure = new_figure()
        for run in self._runs:
            self._line(figure, run, curve := run.curve(metric), dots=dots, line_width=2 if dots else 1.4)
            self._mark_incidents(figure, run, curve)
        return figure

    def _loss_by(self, unit: str, spent: dict[Run, Array]) -> go.Figure:
        figure = new_figure(unit)
        for run, (steps, losses) in self._target.curves.items():
            known = np.isfinite(x := spent[run][run.rows_at(steps)])
            self._line(figure, run, Curve(x[known], losses[known]), dots=self._target.by_evaluation)
        if figure.data:
            figure.add_hline(self._target.loss, line={"color": _INK, "dash": "dot", "width": 1})
        return figure

    def _line(
        self, figure: go.Figure, run: Run, curve: Curve, suffix: str = "", dots: bool = False, **style: Any
    ) -> None:
        if not len(curve.x):
            return
        x, y = curve.thinned()
        name = plain(run.name + suffix)
        mode = "lines+markers" if len(x) <= (100 if dots else 1) else "lines"
        colour = self._colours[run]
        figure.add_scatter(x=x, y=y, name=name, legendgroup=name, mode=mode, line_color=colour, **style)

    def _mark_incidents(self, figure: go.Figure, run: Run, curve: Curve) -> None:
        for kind, labels in self._incidents[run].items():
            _mark(figure, kind, curve, np.array(list(labels)), list(labels.values()))


def _labels(run: Run) -> dict[str, dict[int, str]]:
    """By kind and step. Incidents too close to tell apart share a mark, so that a crash loop costs little."""
    width = max((run.last_step - run.first_step) // (BUCKETS // 4), 1)
    near = defaultdict(list)
    for incident in incidents_of(run):
        near[incident.step // width].append(incident)
    labels = defaultdict(dict)
    for group in near.values():
        texts = [f"Step {each.step:,}: {each.text[:300]}" for each in group[:_MOST_IN_A_LABEL]]
        texts += [f"and {len(group) - len(texts):,} more"] if len(group) > len(texts) else []
        lines = [run.name, *(line for text in texts for line in textwrap.wrap(text, 60))]
        for kind, step in {each.kind: each.step for each in group}.items():
            labels[kind][step] = "<br>".join(map(plain, lines))
    return labels


def _mark(figure: go.Figure, kind: str, curve: Curve, steps: Array, labels: list[str]) -> None:
    small = {"size": _MARKS[kind]["size"] / 2, "line_width": 0.6}  # Or a crowd of them hides the curve.
    if len(curve.x) and len(steps):
        figure.add_scatter(
            x=steps,
            y=np.interp(steps, *curve),
            name=kind,
            legendgroup=kind,
            legendrank=2000,  # After the runs.
            showlegend=not any(figure.select_traces({"mode": "markers", "name": kind})),
            mode="markers",
            marker=_MARKS[kind] | (small if len(steps) > _MOST_LARGE_MARKS else {}),
            zorder=1,
            cliponaxis=False,
            hovertext=labels,
            hoverinfo="text",
        )


def new_figure(unit: str = "step") -> go.Figure:
    axis = {"gridcolor": _GRID, "zeroline": False, "automargin": True, "exponentformat": "SI"}
    return go.Figure(
        layout={
            "template": "none",
            "height": 290,
            "margin": {"l": 45, "r": 10, "t": 30, "b": 25},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": _INK},
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "tracegroupgap": 0},
            "hoverlabel": {"namelength": -1, "align": "left"},
            "xaxis": axis | {"title": {"text": unit, "standoff": 6}, "hoverformat": ",.10~r"},
            "yaxis": axis | {"ticklabelstandoff": 4},
        }
    )


def plain(text: str) -> str:
    return html.escape(text, quote=False)  # Plotly would show `&quot;` as it stands.
