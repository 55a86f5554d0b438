"""Reads what `plan --calibrate` names. It is here because the planner may not import the journal."""

from collections.abc import Callable

from ..common.errors import InputError
from ..common.paths import as_path
from ..configs.hub.files import read_json
from ..journal import RunFolder
from ..planner.calibrate import after_doctor, after_pilot, is_of_kind
from ..planner.chips import Chip


def calibrated(chips: list[Chip], path: str) -> list[Chip]:
    """Those of the kind that was measured change."""
    kind, correct = _pilot(RunFolder(path)) if as_path(path).is_dir() else _doctor(path)
    if not any(is_of_kind(chip, kind) for chip in chips):
        raise InputError(f"--calibrate: {path} measured {kind}, which no --on names. Name that chip.")
    try:
        return [correct(chip) if is_of_kind(chip, kind) else chip for chip in chips]
    except (KeyError, TypeError) as error:
        raise InputError(f"--calibrate: {path} is incomplete ({error}). Measure again.") from None


def _doctor(path: str) -> tuple[str, Callable[[Chip], Chip]]:
    match read_json(as_path(path), "--calibrate"):
        case {"devices": [{"kind": str(kind)}, *_]} as report:
            return kind, lambda chip: after_doctor(chip, report)
    raise InputError(
        f"--calibrate: {path} lists no devices. Name a run, or the output of `meshrun doctor --json`."
    )


def _pilot(folder: RunFolder) -> tuple[str, Callable[[Chip], Chip]]:
    if not (starts := [event for event in folder.events() if event["event"] == "start"]):
        raise InputError(f"--calibrate: {folder.path} holds no run. Train a few steps there first.")
    config = folder.config()
    largest = config.data.largest_batch  # A plan is for that size of a schedule.
    rows = [x for x in folder.metrics() if x.get("step_seconds") and x.get("batch_size", largest) == largest]
    start = next((each for each in reversed(starts) if rows and each["step"] < rows[-1]["step"]), starts[-1])
    # The first line's steps include warming up.
    seconds = [row["step_seconds"] for row in rows if row["step"] > start["step"]][1:]
    return start["device"], lambda chip: after_pilot(chip, config, start, seconds)
