"""`meshrun forecast`'s page: the runs, the law through them, and where it leads."""

import contextlib

import numpy as np
import plotly.graph_objects as go

from ...common.errors import InputError
from ...common.paths import Path, as_path
from ...planner.scaling.fit import Fit, summary
from ..lines import Row
from .charts import COLOURS, new_figure, plain
from .page import render_page, write_page
from .tables import Cells, PageTable

_SIGNATURE = b"<title>meshrun forecast</title>"
_MOST_SIZES = 8


def write_forecast(fit: Fit, forecast: Row, out: str) -> None:
    path = as_path(out)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} does not end in .html. Name a page, such as forecast.html.")
    if path.exists() and not _is_a_forecast(path):
        raise InputError(f"{path} is no forecast's page, and would be overwritten. Name another with --out.")
    rows: list[Cells] = [
        [point.name, f"{point.parameters:,.0f}", f"{point.tokens:,.0f}", f"{point.loss:.4f}", f"{miss:+.2%}"]
        for point, miss in zip(fit.points, np.expm1(fit.misses), strict=True)
    ]
    page = render_page(
        "forecast.html",
        lines=summary(forecast),
        notes=forecast["notes"],
        by_flops=_by_flops(fit, forecast),
        misses=_misses(fit),
        runs=PageTable(["run", "parameters", "tokens", "loss", "residual"], rows),
    )
    write_page(path, page)


def _is_a_forecast(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _SIGNATURE in file.read(4096)
    return False


def _by_flops(fit: Fit, forecast: Row) -> go.Figure:
    figure, (parameters, tokens, losses) = _figure(), fit.runs
    size, length, loss = forecast["parameters"], forecast["tokens"], forecast["loss"]
    flops, target = 6 * parameters * tokens, 6 * size * length

    # Smaller and larger runs with the forecast's tokens a parameter.
    along = np.geomspace(min(flops.min(), target), max(flops.max(), target), 40)
    scales = np.sqrt(along / target)
    lows, highs = np.transpose([fit.loss_range(size * scale, length * scale) for scale in scales])
    band = {"fill": "toself", "fillcolor": "rgba(100, 116, 139, 0.15)", "line_width": 0, "hoverinfo": "skip"}
    figure.add_scatter(
        x=[*along, *along[::-1]], y=[*lows, *highs[::-1]], name="nine times in ten", mode="lines", **band
    )
    name, line = (
        f"the law at {length / size:.3g} tokens a parameter",
        fit.law.loss(size * scales, length * scales),
    )
    figure.add_scatter(x=along, y=line, name=name, mode="lines", line={"color": COLOURS[-1], "dash": "dash"})

    sizes = np.unique(parameters)
    for each in sizes if len(sizes) <= _MOST_SIZES else ():
        seen = tokens[parameters == each]
        span = np.geomspace(seen.min() / 1.3, seen.max() * 1.3, 20)
        style = {"line": {"color": "#94a3b8", "width": 1}, "showlegend": False, "hoverinfo": "skip"}
        figure.add_scatter(x=6 * each * span, y=fit.law.loss(each, span), mode="lines", **style)
    _add_runs(figure, fit, losses)
    low, high = forecast["loss_range"]
    bar = {"array": [high - loss], "arrayminus": [loss - low], "color": COLOURS[1]}
    marker = {"symbol": "diamond", "size": 11, "color": COLOURS[1]}
    figure.add_scatter(x=[target], y=[loss], name="forecast", mode="markers", marker=marker, error_y=bar)
    return figure.update_layout(height=440)


def _misses(fit: Fit) -> go.Figure:
    _add_runs(figure := _figure(), fit, np.expm1(fit.misses))
    return figure.update_layout(showlegend=False).update_yaxes(tickformat="+.1%", zeroline=True)


def _add_runs(figure: go.Figure, fit: Fit, values: np.ndarray) -> None:
    parameters, tokens, _ = fit.runs
    labels = [
        f"{plain(x.name)}<br>{x.parameters:,.0f} parameters<br>{x.tokens:,.0f} tokens" for x in fit.points
    ]
    marker = {"size": 7, "color": np.log(parameters), "colorscale": [[0, "#7dd3fc"], [1, "#1e3a8a"]]}
    name = "runs, the larger models darker"
    figure.add_scatter(
        x=6 * parameters * tokens, y=values, name=name, mode="markers", marker=marker, hovertext=labels
    )


def _figure() -> go.Figure:
    figure = new_figure("FLOPs, as 6 x parameters x tokens")
    return figure.update_xaxes(type="log", exponentformat="power", hoverformat=".3g", dtick=1)
