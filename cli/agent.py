"""The command that launchers run on each host where there is no scheduler. Users don't, so it has no help entry."""

import argparse
import os
import socket
import sys
from pathlib import Path

from ..launch.agent import Agent, Plan
from ..launch.agent_board import Board
from ..launch.job import RestartPolicy
from .arguments import Commands


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("agent", description=run.__doc__)
    parser.set_defaults(run=run)
    for name in ("run-dir", "log"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("processes", "max-restarts"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("first-delay", "longest-delay", "join-seconds", "silence-seconds"):
        parser.add_argument(f"--{name}", type=float, required=True)
    parser.add_argument("--port", type=int)
    parser.add_argument("--hosts", default="")
    parser.add_argument("--on-end")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)


def run(args: argparse.Namespace) -> int:
    """Run this host's worker, in step with the other hosts. Needs MESHRUN_LAUNCH and MESHRUN_PROCESS."""
    plan = Plan(
        command=[sys.executable, "-P", "-m", "meshrun.cli", *args.arguments],
        processes=args.processes,
        restart=RestartPolicy(args.max_restarts, args.first_delay, args.longest_delay),
        address=os.environ.get("MESHRUN_ADDRESS") or socket.gethostname(),
        port=args.port,
        hosts=args.hosts.split(),
        join_seconds=args.join_seconds,
        silence_seconds=args.silence_seconds,
        on_end=args.on_end,
    )
    board = Board(args.run_dir, os.environ["MESHRUN_LAUNCH"], patience=args.silence_seconds)
    return Agent(plan, board, int(os.environ["MESHRUN_PROCESS"]), Path(args.log)).run()
