import argparse
import json

from ..diagnostics.debug.attempt import Attempt
from ..runtime.console import clean_stdout
from ..runtime.environment import simulate_cpu_devices
from .arguments import Commands, add_command, add_cpu_devices, at_least


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "debug", run)
    add = parser.add_argument
    add("folder", metavar="RUN", help="a run folder, which is only read")
    add("words", nargs="*", default=[], metavar="key=value", help="overrides of its config")
    add("--step", type=at_least(1), metavar="N", help="by default where the run last stopped being finite")
    add("--latest", action="store_true", help="the step as it now stands, not as it was before a rollback")
    add("--json", action="store_true", help="print JSON")
    add_cpu_devices(parser)


def run(args: argparse.Namespace) -> None:
    """Replay a step, and find the line that first makes a NaN or an infinity."""
    simulate_cpu_devices(args.cpu_devices)
    attempt = Attempt(args.folder, args.step, args.words, args.latest)

    from ..diagnostics.debug.replay import debug
    from ..runtime.compile_cache import use_user_compile_cache

    use_user_compile_cache()
    with clean_stdout():
        finding = debug(attempt)
    print(json.dumps(finding.to_json()) if args.json else finding)
