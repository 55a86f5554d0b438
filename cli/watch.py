"""`status`, `logs` and `stop`, which work alike for every launcher."""

import argparse
import datetime
import json
import sys
import time
from typing import TextIO

from ..common.errors import InputError, RunError
from ..journal import RunFolder
from ..journal.sweep import read_sweep
from ..launch.launcher import Progress
from ..launch.record import Launch, load_launch
from ..launch.status import run_status
from .arguments import Commands, add_command, at_least

_PATIENCE_SECONDS = 30
_LONGEST_PAUSE = 30


def add_to(commands: Commands) -> None:
    parsers = [add_command(commands, f.__name__, f) for f in (status, logs, stop)]
    for parser in parsers:
        parser.add_argument("folder", metavar="RUN", help="the run folder")
        parser.add_argument(
            "--trust", action="store_true", help="act on a launch.json that is not known to be yours"
        )
    parsers[0].add_argument("--json", action="store_true", help="print JSON")
    parsers[1].add_argument(
        "--process", type=at_least(0), default=0, metavar="N", help="whose output; 0 by default"
    )
    parsers[1].add_argument("--follow", "-f", action="store_true", help="go on until the job ends")


def status(args: argparse.Namespace) -> None:
    """Print a run's state, step, loss, speed, time left and goodput."""
    report = run_status(folder := RunFolder(args.folder), args.trust)
    if args.json:
        print(json.dumps(report))
        return
    parts = [report["state"] + (f" ({report['detail']})" if report["detail"] else "")]
    if sweep := read_sweep(folder.path):
        parts.append(
            f"{sum(run.settled for run in sweep.runs)} of {len(sweep.runs)} runs done  {report['run']}"
        )
    if report["steps"]:
        parts.append(f"step {report['step']}/{report['steps']}")
    if report["loss"] is not None:
        lead = "reward" if report.get("reward") is not None else "loss"
        parts += [f"{lead} {report[lead]:.4f}", f"{report['tokens_per_s']:,.0f} tokens/s"]
    if report["seconds_left"]:
        parts.append(f"{datetime.timedelta(seconds=round(report['seconds_left']))} left")
    if report["goodput"] is not None:
        parts.append(f"goodput {report['goodput']:.0%}")
    if report["restarts"]:
        parts.append(f"{report['restarts']} restart" + ("s" if report["restarts"] > 1 else ""))
    print("  ".join(parts))
    if sweep:
        print(sweep.table())
    if report["slow_hosts"]:
        print(f"Slow: {', '.join(report['slow_hosts'])}")
    if report["fault"]:
        print(f"The first error was on {report['fault']['host']}:\n{report['fault']['error'].rstrip()}")


def logs(args: argparse.Namespace) -> None:
    """Print what a launched job has printed."""
    launch = _launch_of(args)
    if args.process >= launch.launcher.processes:
        raise InputError(
            f"--process {args.process}: the job has processes 0 to {launch.launcher.processes - 1}."
        )
    if args.follow:
        launch.require_harmless("logs")  # Following passes over a log that cannot be read.
        follow(launch, args.process, sys.stdout)
    else:
        print(launch.logs(args.process), end="")


def stop(args: argparse.Namespace) -> None:
    """Have a launched job save and end, and free what it holds."""
    _launch_of(args).stop()
    print(
        "Asked the job, if it still runs, to save and stop. `meshrun status` says when it has.",
        file=sys.stderr,
    )


def follow(launch: Launch, process: int, out: TextIO) -> Progress:
    """Prints a process's output until the job ends."""
    shown, began = "", time.monotonic()
    while True:
        progress = launch.progress(_PATIENCE_SECONDS)
        if progress.state != "queued":
            try:
                text = launch.logs(process)
            except (InputError, RunError):
                text = ""  # A host that is being replaced has no log, which is no reason to stop waiting.
            print(text.removeprefix(shown), end="", file=out, flush=True)
            shown = text or shown
        if progress.state == "ended":
            return progress
        # A scheduler is shared, so the longer the job, the less often it is asked.
        time.sleep(min(0.5 + (time.monotonic() - began) / 30, _LONGEST_PAUSE))


def _launch_of(args: argparse.Namespace) -> Launch:
    folder = RunFolder(args.folder)
    if launch := load_launch(folder, args.trust):
        return launch
    if not read_sweep(folder.path):
        folder.require_run()
    raise InputError(f"{folder.path} was not started by `meshrun launch`. Use its terminal: Ctrl-C saves.")
