"""A chip's figures, corrected by what `meshrun doctor --json` or a pilot run has measured."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.mesh import MeshConfig
from .chips import Chip
from .cluster import Cluster
from .efficiency import fitted
from .layouts import Work
from .search import as_configured


def is_of_kind(chip: Chip, kind: str) -> bool:
    return not chip.kinds or chip.matches(kind)


def after_doctor(chip: Chip, report: dict[str, Any]) -> Chip:
    devices, links = report["devices"], fitted().links
    hosts = len({device["host"] for device in devices})

    def median(figures: Iterable[float | None], times: float) -> float | None:
        known = [figure for figure in figures if figure]
        return statistics.median(known) * times * chip.devices if known else None

    def bandwidth(span: str) -> list[float]:
        return [link["gb_per_s"] for link in report["links"] if link["span"] == span]

    # On a torus both all-reduces run over some of its links, and say little about the rest.
    figures = {
        "measured_tflops": median((device["tflops"] for device in devices), 1),
        "memory_gb_per_s": median((device["memory_gb_per_s"] for device in devices), 1),
        "link_gb_per_s": not chip.torus and median(bandwidth("within"), 1 / links),
        "network_gbit_per_s": not chip.torus and median(bandwidth("between"), 8 / links),
        "node": not chip.torus and hosts > 1 and len(devices) // hosts // chip.devices,
        "storage_mb_per_s": median(
            (each["write_mb_per_s"] for each in report["storage"]), len(report["storage"]) / len(devices)
        ),
    }
    return chip.changed({key: figure for key, figure in figures.items() if figure}, "--calibrate")


def after_pilot(chip: Chip, config: RunConfig, start: dict[str, Any], step_seconds: list[float]) -> Chip:
    """`start` is the run's event of that name."""
    if not step_seconds:
        raise InputError("--calibrate: the pilot has logged too few steps. Let it log two lines or more.")
    config = config.with_keys("step", **start.get("chosen", {}))
    if config.step.precision == "auto" and start["device"] == "cpu":
        config = config.with_keys("step", precision="f32")
    predicted = planned_seconds(chip, config, MeshConfig(**start["mesh"]))
    return chip.changed({"pace": chip.pace * predicted / statistics.median(step_seconds)}, "--calibrate")


def planned_seconds(chip: Chip, config: RunConfig, mesh: MeshConfig) -> float:
    """Of a step on that very mesh."""
    cluster = Cluster.of(chip, max(math.prod(size for _, size in mesh) // chip.devices, 1))
    return as_configured(Work(config.model_copy(update={"mesh": mesh}), chip), cluster).timing.seconds
