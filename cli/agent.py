"""The command that launchers run on each host where there is no scheduler. Users don't, so it has no help entry."""

import argparse
import fcntl
import json
import os
import socket
import sys
from pathlib import Path

from ..launch.agent.agent import Agent
from ..launch.agent.board import Board
from ..launch.agent.lead import Assignment
from ..launch.restarts import RestartPolicy
from .arguments import Commands


def add_to(commands: Commands) -> None:
    parser = commands.add_parser("agent", description=run.__doc__)
    parser.set_defaults(run=run)
    for name in ("run-dir", "log"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--restart", type=json.loads, required=True)
    parser.add_argument("--slices", type=bool, default=False)
    for name in ("join-seconds", "silence-seconds"):
        parser.add_argument(f"--{name}", type=float, required=True)
    parser.add_argument("--port", type=int)
    parser.add_argument("--hosts", default="")
    parser.add_argument("--on-end")
    parser.add_argument("--on-end-delay", type=float, default=0.0)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)


def run(args: argparse.Namespace) -> int:
    """Run this host's worker, in step with the other hosts. Needs MESHRUN_LAUNCH and MESHRUN_PROCESS."""
    plan = Assignment(
        command=[sys.executable, "-P", "-m", "meshrun.cli", *args.arguments],
        processes=args.processes,
        restart=RestartPolicy(**args.restart),
        address=os.environ.get("MESHRUN_ADDRESS") or socket.gethostname(),
        port=args.port,
        hosts=args.hosts.split(),
        slices=args.slices,
        join_seconds=args.join_seconds,
        silence_seconds=args.silence_seconds,
        on_end=args.on_end,
        on_end_delay=args.on_end_delay,
    )
    board = Board(args.run_dir, os.environ["MESHRUN_LAUNCH"], patience=args.silence_seconds)
    with open(f"{args.log}.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # This host's agent was only cut off, and is still there.
            return 0
        return Agent(plan, board, int(os.environ["MESHRUN_PROCESS"]), Path(args.log)).run()
