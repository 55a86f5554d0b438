"""The names that meshrun uses in a run folder. Nothing else there is its to read as a run, change or delete."""

import contextlib
import functools
import json
from collections.abc import Sequence

from .paths import Path
from .storage import fresh

CONFIG, VERSIONS, LAUNCH = "config.yaml", "versions.json", "launch.json"
SWEEP, SWEEP_REPORT, LADDER = OF_A_SWEEP = "sweep.json", "report.html", "ladder.yaml"
# A launcher may write these before the run has started.
BEFORE_THE_START = (
    LAUNCH,
    "tpu.json",
    "events.jsonl",
    "events.segments",
    "agents",
    "claims",
    "faults",
    "compiled",
)
OF_A_RUN = (
    *(CONFIG, VERSIONS, "tokenizer.json", "tokenizer_config.json", "metrics.jsonl", "metrics.segments"),
    *("goodput.json", "checkpoints", "frozen", "profiles", "tensorboard", "wandb-id.txt"),
    *("rollouts.jsonl", "rollouts.segments"),
)


def is_run_folder(folder: Path) -> bool:
    """Other tools write a config.yaml too. `versions.json` is the first thing that a run writes."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return {"format", "python"} <= json.loads(fresh(folder / VERSIONS).read_bytes()).keys()
    return False


def holds_a_run(folder: Path) -> bool:
    """Also one that has lost its `versions.json`, but could be resumed."""
    return is_run_folder(folder) or any(folder.glob("checkpoints/*/meshrun.json"))


def without_run_files(paths: Sequence[str]) -> list[str]:
    """A run folder may lie among the data, or the data in a run folder."""
    names, is_run = {*OF_A_RUN, *OF_A_SWEEP, *BEFORE_THE_START}, functools.cache(_has_a_run_or_launch)

    def is_of_a_run(path: str) -> bool:
        parts = path.split("/")
        return any(part in names and is_run("/".join(parts[:n]) or "/") for n, part in enumerate(parts))

    return [path for path in paths if not is_of_a_run(path)]


def _has_a_run_or_launch(folder: str) -> bool:
    for name, keys in ((LAUNCH, {"launcher", "handle"}), (SWEEP, {"format", "ladder", "runs"})):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if keys <= json.loads((Path(folder) / name).read_bytes()).keys():
                return True
    return is_run_folder(Path(folder))
