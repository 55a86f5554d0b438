import argparse
import dataclasses
import json
import sys

from ..common.errors import Exit
from ..runtime import distributed, hosts
from ..runtime.console import clean_stdout
from ..runtime.environment import simulate_cpu_devices
from .arguments import Commands, add_command, add_config, add_cpu_devices, config_of


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "doctor", run)
    add_config(parser)
    add_cpu_devices(parser)
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")


def run(args: argparse.Namespace) -> Exit:
    """Check the software, devices, links and storage that a run would use."""
    config = config_of(args)
    simulate_cpu_devices(args.cpu_devices)
    sys.stdout.flush()
    with clean_stdout():  # Gloo and NCCL greet their peers there, which would spoil the JSON.
        distributed.join()
        from ..diagnostics.doctor.report import examine

        report = examine(config)
    if hosts.is_leader():
        figures = {"healthy": not report.problems, **dataclasses.asdict(report)}
        print(json.dumps(figures) if args.json else report, flush=True)
    distributed.leave()  # A launcher ends the job at the first failure, so nobody exits until the report is out.
    return Exit.FAILED if report.problems else Exit.FINISHED
