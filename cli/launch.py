import argparse
import dataclasses
import sys

from ..journal import Journal
from ..launch import Job, Restart, RestartPolicy, run_local
from ..trainer.start import plan_start
from .arguments import Commands, add_command, add_config, add_cpu_devices, at_least, config_of


def add_to(commands: Commands) -> None:
    launchers = commands.add_parser("launch", help="Train with several processes.").add_subparsers(
        required=True
    )
    parser = add_command(launchers, "local", run)
    add_config(parser)
    parser.add_argument("--processes", type=at_least(1), required=True, metavar="N")
    parser.add_argument("--max-restarts", type=at_least(0), default=3, metavar="N", help="after failures")
    add_cpu_devices(parser)


def run(args: argparse.Namespace) -> int:
    """Train with several processes on this machine, and restart them if they fail."""
    config = config_of(args)
    command = [sys.executable, "-P", "-m", "meshrun.cli", "train", *args.words]
    if args.cpu_devices:
        config.mesh_on(args.cpu_devices * args.processes)
        command += ["--cpu-devices", str(args.cpu_devices)]
    folder = plan_start(config).folder

    def record(restart: Restart) -> None:
        with Journal(folder) as journal:
            journal.event("restart", **dataclasses.asdict(restart))

    return run_local(Job(command, args.processes, restart=RestartPolicy(args.max_restarts)), record)
