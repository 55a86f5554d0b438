"""`log.norms` as heat maps of layers against steps, which stay readable where 80 curves would not."""

import math
from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go

from ..lines import LAYERS, NORMS
from .charts import RED, new_figure, plain
from .curves import Array
from .runs import Run

_MOST_RUNS, _MOST_COLUMNS, _MOST_LABELS = 4, 200, 24


def norm_maps(runs: Sequence[Run]) -> list[tuple[str, Run, go.Figure]]:
    """With their titles, for the first few runs that have logged any."""
    maps = []
    for run in [run for run in runs if any(name.startswith(NORMS) for name in run.metrics)][:_MOST_RUNS]:
        parts = [name.removeprefix(NORMS[0]) for name in run.metrics if name.startswith(NORMS[0])]
        parts = [part for part in parts if all(kind + part in run.metrics for kind in NORMS)]
        if not parts:  # A task has used such a name.
            continue
        parts.sort(key=lambda part: ("embed" not in part, not part.endswith(LAYERS), part == "head"))
        weights, gradients, updates = (
            np.column_stack([run.metrics[x + part] for part in parts]) for x in NORMS
        )
        labels = [label for part in parts for label in _labels(part, run.metrics[NORMS[0] + part])]
        logged = np.isfinite(weights).any(1)
        if not logged.any() or not weights.shape == gradients.shape == updates.shape:
            continue
        shown = {"Weight norms": weights, "Gradient norms": gradients, "Update norms": updates}
        shown["Update over weight"] = updates / np.where(weights == 0, np.inf, weights)
        maps += [(title, run, _heat_map(run.steps[logged], x[logged], labels)) for title, x in shown.items()]
    return maps


def _labels(part: str, values: Array) -> list[str]:
    return [part] if values.ndim == 1 else [f"{part.removesuffix('s')} {n}" for n in range(values.shape[1])]


def _heat_map(steps: Array, norms: Array, labels: list[str]) -> go.Figure:
    """A column has the largest of its steps' values, so that every spike still shows."""
    starts = np.arange(0, len(steps), math.ceil(len(steps) / _MOST_COLUMNS))
    peaks = np.maximum.reduceat(norms, starts).T.astype(np.float32)
    decades = np.log10(np.where(peaks > 0, peaks, np.nan))
    axes = {"x": steps[starts], "y": [*map(plain, labels)], "hoverongaps": False}
    figure = new_figure().add_heatmap(
        z=decades,
        customdata=peaks,
        colorscale="Viridis",
        colorbar={"thickness": 12, "outlinewidth": 0, **_ticks(decades[np.isfinite(decades)])},
        hovertemplate="%{y}, step %{x}: %{customdata:.3~g}<extra></extra>",
        **axes,
    )
    if (broken := np.isnan(peaks)).any():
        figure.add_heatmap(
            z=np.where(broken, np.float32(1), np.nan),
            colorscale=[RED, RED],
            showscale=False,
            hovertemplate="%{y}, step %{x}: not finite<extra></extra>",
            **axes,
        )
    figure.update_layout(height=min(max(290, 60 + 6 * len(labels)), 640), showlegend=False, margin_t=10)
    named = np.unique(np.linspace(0, len(labels) - 1, _MOST_LABELS).round().astype(int))
    return figure.update_xaxes(showgrid=False).update_yaxes(
        type="category", tickvals=[axes["y"][n] for n in named], showgrid=False
    )


def _ticks(decades: Array) -> dict[str, list[float] | list[str]]:
    """The colours follow the logarithm, and the labels the value."""
    places = np.linspace(decades.min(), decades.max(), 5).tolist() if len(decades) else []
    return {"tickvals": places, "ticktext": [f"{10**each:.3g}" for each in places]}
