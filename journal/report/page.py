"""Writes tables, charts and Plotly's own script as one page."""

import math
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from ...common.errors import InputError, reason_of
from ...common.paths import Path, as_path
from ...common.storage import make_folder, write_atomically
from . import tables
from .charts import Charts, colours_of
from .norms import norm_maps
from .runs import Run, read_runs
from .target import choose_target


def render_page(template: str, **values: Any) -> str:
    """`template` is a file of this folder that extends `base.html`."""
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (resources.files(__package__) / name).read_text("utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(plotly=get_plotlyjs(), **values)


def render(runs: Sequence[Run], loss: float | None) -> str:
    target = choose_target(runs, loss)
    return render_page(
        "page.html",
        runs=runs,
        target=target,
        loss_given=loss is not None,
        # A policy gradient's loss stays near 0, so there is none to reach.
        by_loss=loss is not None or any(run.last("reward") is None for run in runs),
        tables=tables,
        charts=Charts(runs, target),
        norm_maps=norm_maps(runs),
        colours=colours_of(runs),
    )


def write_report(folders: Sequence[str], out: str, loss: float | None = None) -> Path:
    path = as_path(out)
    if path.suffix.lower() not in (".html", ".htm"):  # None of a run's own files has such a name.
        raise InputError(
            f"--out {out} does not end in .html, so it might replace a run's own file. "
            "Name a page, such as report.html."
        )
    if loss is not None and not math.isfinite(loss):
        raise InputError(f"--loss {loss} is not a loss that a run can reach. Give a number, such as 2.5.")
    write_page(path, render(read_runs(folders), loss))
    return path


def write_page(path: Path, page: str) -> None:
    try:
        if path.is_dir():
            raise IsADirectoryError("it is a folder")
        make_folder(path.parent)
        write_atomically(path, [page.encode(errors="replace")])  # A folder's name need not be UTF-8.
    except Exception as error:  # The errors of gcsfs and google-auth share no narrower base.
        raise InputError(
            f"--out: cannot write {path} ({reason_of(error)}). Name a file in a writable folder."
        ) from error
