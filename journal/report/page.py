"""Puts tables, charts and Plotly's own script into one page."""

from collections.abc import Sequence
from importlib import resources

import jinja2
from plotly.offline import get_plotlyjs

from . import tables
from .charts import Charts, colours_of
from .runs import Run
from .target import choose_target


def render(runs: Sequence[Run], loss: float | None) -> str:
    target = choose_target(runs, loss)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((resources.files(__package__) / "page.html").read_text("utf-8"))
    return template.render(
        runs=runs,
        target=target,
        loss_given=loss is not None,
        tables=tables,
        charts=Charts(runs, target),
        colours=colours_of(runs),
        plotly=get_plotlyjs(),
    )
