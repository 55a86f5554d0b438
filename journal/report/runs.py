"""What the report knows of a run, read from its folder."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...common.errors import InputError, reading
from ...common.paths import as_path
from ...common.yaml_text import MAX_STORED_BYTES, parse_yaml
from ..folder import RunFolder
from ..goodput import read_goodput
from ..lines import BENCHMARK, Row
from ..rollouts import read_rollouts
from .columns import read_columns
from .curves import Array, Curve

_MOST_ROLLOUTS = 8


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    config: dict[str, str]
    """By dotted key."""
    metrics: dict[str, Array]
    """A value for each logged step, NaN where there is none."""
    events: list[Row]
    goodput: Row | None
    rollouts: Sequence[Row] = ()
    """A few lines, from all over the run."""

    @property
    def benchmarks(self) -> list[str]:
        """Their metrics, those of the tasks that the config names before their members'."""
        named = re.findall(r"[^\s\[\],]+", self.config.get("eval.tasks", ""))
        found = [metric for metric in self.metrics if metric.startswith(BENCHMARK)]
        return sorted(found, key=lambda metric: metric.split("/")[1] not in named)

    @property
    def steps(self) -> Array:
        return self.metrics["step"]

    @property
    def first_step(self) -> int:
        """A branch does not begin at 0."""
        return next((event["step"] for event in self.events if event["event"] == "start"), 0)

    @property
    def last_step(self) -> int:
        return int(self.steps[-1]) if len(self.steps) else self.first_step

    def curve(self, metric: str) -> Curve:
        values = self.metrics.get(metric, self.steps * np.nan)
        known = np.isfinite(values)
        return Curve(self.steps[known], values[known])

    def last(self, metric: str) -> float | None:
        values = self.curve(metric).y
        return float(values[-1]) if len(values) else None

    def rows_at(self, steps: Array) -> Array:
        return np.searchsorted(self.steps, steps)

    def seconds(self) -> Array:
        """The wall time at each logged step or, where the run recorded none, the time spent in steps."""
        each = np.diff(self.steps, prepend=self.first_step) * self.metrics["step_seconds"]
        elapsed = self.metrics["elapsed_seconds"]
        return np.where(np.isnan(elapsed), np.nancumsum(each), elapsed)


def spent_before(run: Run) -> tuple[float, float] | None:
    """The seconds and dollars that a branch's ancestors took to its first step. None if their record is gone."""
    if not run.first_step:
        return 0, 0
    restored = next((event["path"] for event in run.events if event["event"] == "restore"), "")
    try:
        parent = _read(re.sub(r"/checkpoints/\d+$", "", restored or run.config["run.branch_from"]), "")
    except (InputError, KeyError):
        return None
    if not parent.first_step < run.first_step <= parent.last_step or not (earlier := spent_before(parent)):
        return None
    steps = np.append(parent.first_step, parent.steps)
    seconds, dollars = (
        before + float(np.interp(run.first_step, steps, np.append(0, spent)))
        for before, spent in zip(earlier, (parent.seconds(), parent.metrics["cost_usd"]), strict=True)
    )
    return seconds, dollars


def read_runs(paths: Sequence[str]) -> list[Run]:
    unique = list(dict.fromkeys(os.fspath(as_path(path)) for path in paths))
    return [_read(path, name) for path, name in zip(unique, _names(unique), strict=True)]


def _names(paths: list[str]) -> Iterator[str]:
    """The shortest end of each path that no other shares."""
    for path in paths:
        parts, others = path.split("/"), set(paths) - {path}
        ends = ("/".join(parts[start:]) for start in reversed(range(len(parts))))
        yield next((end for end in ends if not any(other.endswith(f"/{end}") for other in others)), path)


def _read(path: str, name: str) -> Run:
    with reading(path):
        folder = RunFolder(path)
        folder.require_run()
        config = parse_yaml(folder.config_path.read_bytes(), os.fspath(folder.config_path), MAX_STORED_BYTES)
        if not isinstance(config, dict) or not isinstance(config.get("run"), dict):
            raise InputError(
                f"{folder.config_path} is not a run's config. Name the folder that run.dir named."
            )
        return Run(
            name,
            dict(_flat(config)),
            read_columns(folder.metrics_path),
            folder.events(),
            read_goodput(folder),
            read_rollouts(folder.rollouts_path, _MOST_ROLLOUTS),
        )


def _flat(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", _as_text(value)


def _as_text(value: Any) -> str:
    match value:
        case list():
            return f"[{', '.join(map(_as_text, value))}]"
        case dict():
            return "{" + ", ".join(f"{key}: {_as_text(item)}" for key, item in value.items()) + "}"
        case str() if re.fullmatch(r"\d+\.\d{15,}(e-\d+)?", value):
            return f"{float(value):.12g}"  # A derived rate is stored as 0.0006000000000000001.
    return "null" if value is None else str(value)
