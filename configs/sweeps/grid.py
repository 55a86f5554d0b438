"""From `--over KEY=[VALUES]` to a checked config, and a folder's name, for each combination."""

import contextlib
import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...common.errors import InputError
from ...common.paths import Path, as_path
from ...common.plugins import is_plugin_name
from ...common.yaml_text import parse_yaml
from ..loading import config_from, overridden
from ..run import RunSection
from ..scaling import Tree
from ..schema import RunConfig
from ..section import typed
from .ladder import as_ladder

MOST_RUNS = 1000
_LONGEST_NAME = 120
_RATES = ("lr", "min_lr", "schedule", "warmup_steps", "decay_steps", "cooldown")


class Point(NamedTuple):
    name: str
    """Of its folder. It depends on its own values alone, so a grid can grow."""
    overrides: dict[str, Any]
    config: RunConfig


class Grid(NamedTuple):
    dir: Path
    points: list[Point]
    rule: Tree | None
    """For a ladder, the config that scales to any of its sizes."""
    notes: list[str]


def make_grid(
    tree: Tree,
    overrides: Sequence[str],
    over: Sequence[str],
    ladder: str | None = None,
    paths: Sequence[Sequence[str]] = (),
) -> Grid:
    """`paths` has further overrides for each run, with which a launch makes its relative paths absolute."""
    tree = overridden(tree, overrides)
    axes = _axes([*([f"model.layers={ladder}"] if ladder is not None else []), *over])
    stated = (override.partition("=")[0] for override in overrides)
    notes = [f"The sweep's values replace the override of {key}." for key in stated if key in axes]
    folder = as_path(_run_dir(tree))
    if ladder is not None:
        tree, axes, more = as_ladder(tree, axes)
        notes += more
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(
            f"The grid has {count:,} runs, and a sweep may have {MOST_RUNS:,}. Give fewer values."
        )

    points: dict[str, Point] = {}
    for n, values in enumerate(itertools.product(*axes.values())):
        point = _point(tree, dict(zip(axes, values, strict=True)), paths[n] if paths else ())
        if point.name in points:
            raise InputError(f"The grid has {describe(point.overrides)} twice. List each value once.")
        points[point.name] = point
    return Grid(folder, [*points.values()], tree if ladder is not None else None, notes)


def program_keys(config: RunConfig) -> dict[str, Any]:
    """Those that the compiled programs may depend on: not the rates, which the step takes as an argument."""
    keys = config.to_dict()
    del keys["run"]["dir"]
    if not is_plugin_name(config.optimizer.name):  # A user's own optimiser holds its schedule.
        optimizer = keys["optimizer"]
        optimizer |= dict.fromkeys(_RATES)
        optimizer["groups"] = [group | {"lr_scale": None} for group in optimizer["groups"]]
    return keys


def describe(overrides: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={as_text(value)}" for key, value in overrides.items())


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


@contextlib.contextmanager
def blaming(overrides: Mapping[str, Any]) -> Iterator[None]:
    """Says which of the grid's runs is at fault."""
    try:
        yield
    except InputError as error:
        raise InputError(f"With {describe(overrides)}: {error}") from None


def _axes(over: Sequence[str]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for text in over:
        key, _, listed = (part.strip() for part in text.partition("="))
        values = parse_yaml(listed, f"the values of {key}") if key and listed.startswith("[") else None
        if not (isinstance(values, list) and values):
            raise InputError(
                f"{text!r} does not list values. Write them in brackets, as in "
                "--over 'optimizer.lr=[1e-3, 3e-3]' or --ladder '[2, 3, 4]'."
            )
        for other in axes:
            if other == key or other.startswith(f"{key}."):
                raise InputError(f"The sweep sets {other} twice. Keep one list, or put {key} first.")
        axes[key] = values
    if not axes:
        raise InputError(
            "A sweep needs values. Add --over 'optimizer.lr=[1e-3, 3e-3]', or --ladder '[2, 3, 4]'."
        )
    return axes


def _point(base: Tree, values: dict[str, Any], paths: Sequence[str]) -> Point:
    with blaming(values):
        tree = overridden(base, values)
        if _run_dir(tree) != _run_dir(base):
            raise InputError("a sweep names its runs' folders itself. Set run.dir once, outside --over.")
        resolved = config_from(tree, paths).to_dict()
        overrides = {key: _canonical(key, value, resolved) for key, value in values.items()}
        name = _name(overrides)
        # Loaded again, as a run that has begun has a say in its own config.
        config = config_from(tree, [*paths, f"run.dir={as_path(_run_dir(base)) / name}"])
        config.data.require_train()
    return Point(name, overrides, config)


def _run_dir(tree: Tree) -> str:
    stated = run.get("dir") if isinstance(run := tree.get("run"), dict) else None
    if not isinstance(stated, str | None) or stated == "":
        raise InputError(f"run.dir={stated} is not valid. Name a folder.")
    return stated or RunSection.model_fields["dir"].default


def _canonical(key: str, value: Any, resolved: Any) -> Any:
    """With the type that the schema has given it, so that `1e-3` and `0.001` are one run."""
    try:
        for part in key.split("."):
            resolved = resolved[int(part) if isinstance(resolved, list) else part]
    except (LookupError, TypeError, ValueError):
        resolved = None
    if isinstance(value, str) and isinstance(resolved, str):
        return value
    if isinstance(value, str) and isinstance(resolved, int | float):
        return resolved
    value = json.loads(json.dumps(typed(value), default=str), parse_constant=str)
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value


def _name(overrides: dict[str, Any]) -> str:
    def word(text: str) -> str:
        if re.fullmatch(r"[a-z0-9.-]{1,40}", text):
            return text
        # Some file systems ignore case. The digest keeps apart what the readable part no longer does.
        return f"{'-'.join(re.findall('[a-z0-9]+', text.lower()))[-24:].strip('-')}-{_digest(text)}".lstrip(
            "-"
        )

    def of(value: Any) -> str:
        return word(value if isinstance(value, str) else json.dumps(value, sort_keys=True).replace("e+", "e"))

    keys = {key: key if re.fullmatch(r"[a-z0-9_.]+", key) else word(key) for key in sorted(overrides)}
    name = "_".join(f"{text}-{of(overrides[key])}" for key, text in keys.items())
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}-{_digest(name)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
