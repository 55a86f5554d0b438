import argparse
import json
import sys
import time

from ..common.errors import InputError, RunError
from ..configs.run import MOST_PROFILED_STEPS
from ..journal import RunFolder
from ..journal.lines import Row
from ..journal.lock import is_held
from ..journal.profiles import describe, leave_request, take_request
from .arguments import Commands, add_command, at_least


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "profile", run)
    parser.add_argument("folder", metavar="RUN", help="the run folder")
    parser.add_argument("--steps", type=at_least(1), default=5, metavar="N", help="5 by default")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    """Profile a running job's next steps, and say what bounds them. Of any other run, show the last profile."""
    folder = RunFolder(args.folder)
    folder.require_run()
    if args.steps > MOST_PROFILED_STEPS:
        raise InputError(
            f"--steps {args.steps}: a trace is held in memory. Ask for up to {MOST_PROFILED_STEPS}."
        )
    if is_held(folder):
        profile = _ask(folder, args.steps)
    elif not (profile := next(reversed(_answers(folder)), None)):
        raise InputError(
            f"No job is running in {folder.path}, and it holds no profile. Train with 'log.profile=[20, 24]'."
        )
    if profile["event"] == "profile_failed":
        raise RunError(f"The profile failed: {profile['error']}.")
    print(json.dumps(profile) if args.json else describe(profile))


def _ask(folder: RunFolder, steps: int) -> Row:
    known, held = len(_answers(folder)), True
    leave_request(folder, steps)
    print(f"Waiting for the job to profile {steps} steps.", file=sys.stderr)
    try:
        while not (new := _answers(folder)[known:]):
            if not held:
                raise RunError("The job ended before it had made the profile.")
            time.sleep(0.5)
            held = is_held(folder)
    finally:
        take_request(folder)  # Or the run's next start would answer it.
    return new[0]


def _answers(folder: RunFolder) -> list[Row]:
    return [event for event in folder.events() if event["event"] in ("profile", "profile_failed")]
