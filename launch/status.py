"""Where a run stands, from its folder and one quick question to its scheduler."""

from typing import Any

import yaml

from ..common.errors import Exit, InputError
from ..common.run_files import holds_a_run
from ..journal import RunFolder
from ..journal.endings import STATE_BY_LAST_EVENT
from ..journal.faults import first_fault
from ..journal.goodput import read_goodput
from ..journal.lines import last_rows, seconds_left
from ..journal.sweep import read_sweep
from .record import Launch, load_launch

_SCHEDULER_SECONDS = 0.5
_BY_STATUS: dict[Any, str] = {Exit.FINISHED: "finished", Exit.START_AGAIN: "stopped"}


def run_status(folder: RunFolder, trust: bool = False) -> dict[str, Any]:
    """For a sweep, the step, loss and speed are those of the run that it is at."""
    launch, sweep = load_launch(folder, trust), read_sweep(folder.path)
    if not (launch or sweep):
        folder.require_run()
        if not holds_a_run(folder.path):
            raise InputError(f"{folder.path} holds no run: its config.yaml is not meshrun's. Name a run.dir.")
    events = last_rows(folder.events_path)
    state, detail = _state(launch, events)
    started = max(
        [launch.time if launch else 0, *(each["time"] for each in events if each["event"] == "start")]
    )
    fault = first_fault(folder, since=started) if state in ("failed", "unknown") else None
    job = {"state": state, "detail": detail, "launcher": launch and launch.kind}
    if not sweep:
        return job | _progress(folder, events) | {"fault": fault and fault._asdict()}
    current = next((run for run in sweep.runs if run.state == "running"), None)
    current = current or next((run for run in sweep.runs if not run.settled), sweep.ranked()[0])
    run = RunFolder(folder.path / current.name)
    return (job | _progress(run, last_rows(run.events_path))) | {
        "restarts": _restarts(events),
        "fault": fault and fault._asdict(),
        "run": current.name,
        "runs": sweep.as_json(folder.path),
    }


def _progress(folder: RunFolder, events: list[dict[str, Any]]) -> dict[str, Any]:
    last = metrics[-1] if (metrics := last_rows(folder.metrics_path)) else {}
    stop = events[-1]["step"] if events and events[-1]["event"] in ("stop", "end") else 0
    step, goodput = max(last.get("step", 0), stop), read_goodput(folder) or {}
    steps = _steps(folder) if folder.holds_run() else None
    return {
        "step": step,
        "steps": steps,
        "loss": last.get("loss"),
        **({"reward": last["reward"]} if "reward" in last else {}),
        "tokens_per_s": last.get("tokens_per_s"),
        "mfu": last.get("mfu"),
        "seconds_left": seconds_left(last | {"step": step}, steps) if steps and last else None,
        "goodput": goodput.get("goodput"),
        "restarts": max(goodput.get("restarts", 0), _restarts(events)),
        "seconds": goodput.get("seconds", {}),
        "slow_hosts": goodput.get("slow_hosts", []),
    }


def _restarts(events: list[dict[str, Any]]) -> int:
    return sum(each["event"] == "restart" for each in events)


def _steps(folder: RunFolder) -> int:
    try:
        return int(yaml.safe_load(folder.config_path.read_bytes())["run"]["steps"])
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{folder.path} holds no run: its config.yaml is not meshrun's. Name the folder that run.dir named."
        ) from None


def _state(launch: Launch | None, events: list[dict[str, Any]]) -> tuple[str, str]:
    by_events = STATE_BY_LAST_EVENT.get(events[-1]["event"], "running") if events else "unknown"
    if not launch:
        return by_events, ""
    progress = launch.progress(_SCHEDULER_SECONDS)
    if progress.state == "unknown":
        current = bool(events) and events[-1]["time"] > launch.time
        return by_events if current else "unknown", progress.detail or "the scheduler did not answer in time"
    state = _BY_STATUS.get(progress.status, "failed") if progress.state == "ended" else progress.state
    return state, progress.detail
