"""A run's faults and restarts, each in a sentence and at a step."""

from collections import defaultdict
from typing import Literal, NamedTuple

from ...common.errors import Exit
from ..endings import how_it_ended
from ..lines import NOT_FINITE, Row
from .runs import Run

type IncidentKind = Literal["fault", "restart"]

_FAULTS = {
    "fault": "{error}",
    "hang": "{host} hung ({activity}).",
    "silent_host": "{host} stopped answering.",
    "slow_host": "{cause}",
    "save_failed": "A save failed: {error}",
    "benchmark_failed": "{error}",
    "local_save_failed": "A local save failed: {error}",
    "damaged_checkpoint": "The checkpoint of step {checkpoint} is damaged: {cause}.",
    "miscomputed": "A chip computed wrongly: {symptom}.",
}
_ENDINGS = ("end", "stop", "fault", "hang", "restart")


class Incident(NamedTuple):
    time: float
    step: int
    kind: IncidentKind
    text: str


def incidents_of(run: Run) -> list[Incident]:
    found: list[Incident] = []
    ending = "end"  # Nothing is amiss before the first start.
    for event, step in zip(run.events, _steps(run), strict=True):
        name, time = event["event"], event["time"]
        if name in _FAULTS:
            found.append(Incident(time, step, "fault", _FAULTS[name].format_map(defaultdict(str, event))))
        elif name == NOT_FINITE and "cause" in event:
            found.append(Incident(time, step, "fault", f"The step was not finite. {event['cause']}"))
        elif name == "restart" and event["status"] != Exit.START_AGAIN:
            found.append(Incident(time, step, "fault", _death(event)))
        elif name == "rollback":
            found.append(Incident(time, step, "fault", event["cause"]))
            found.append(Incident(time, event["step"], "restart", f"Rolled back to step {event['step']:,}."))
        elif name == "start" and ending != "end":
            if not ending:
                found.append(Incident(time, step, "fault", "The job was killed, or lost its host."))
            found.append(Incident(time, step, "restart", f"Started again from step {step:,}."))
        ending = name if name in _ENDINGS else "" if name == "start" else ending
    return found


def _steps(run: Run) -> list[int]:
    """A fault that names no step stands where the run went on from, as the metrics of later steps are gone."""
    steps, following = [], run.last_step
    for event in reversed(run.events):
        if event["event"] != "hang" or event["step"]:  # A resumed job that hangs while starting says 0.
            following = event.get("step", following)
        steps.append(event.get("at", following))
    return steps[::-1]


def _death(event: Row) -> str:
    who, status = event.get("host") or f"Process {event['process']}", event["status"]
    return f"{who} {'was lost' if status is None else how_it_ended(status)}."
