"""Parses the command line, and turns what goes wrong into a message and an exit status."""

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from ..common.errors import Exit, InputError, RunError
from ..journal.faults import without_secrets
from ..runtime import hosts
from ..runtime.console import NeverFailing
from ..runtime.distributed import PeersMissing
from ..trainer import Stopped
from .arguments import Parser, parse

# Each command's module, in the order of the help.
COMMANDS = {
    "train": "train",
    "config": "config",
    "data": "data",
    "eval": "evaluate",
    "sample": "sample",
    "export": "export",
    "sweep": "sweep",
    "forecast": "forecast",
    "plan": "plan",
    "compile": "compile",
    "launch": "launch",
    **dict.fromkeys(["status", "logs", "stop"], "watch"),
    "profile": "profile",
    "report": "report",
    "debug": "debug",
    "doctor": "doctor",
    "agent": "agent",
}


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
    """Given a command's name, it imports no other."""
    parser = Parser(prog="meshrun", description="Train models with JAX, from a laptop to a pod.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in [COMMANDS[command]] if command in COMMANDS else dict.fromkeys(COMMANDS.values()):
        importlib.import_module(f".{module}", __package__).add_to(commands)
    return parser


def run(argv: Sequence[str]) -> int:
    try:
        args = parse(build_parser(*argv[:1]), argv)
        return args.run(args) or Exit.FINISHED
    except InputError as error:
        return _fail(error, Exit.BAD_INPUT)
    except Stopped as error:
        return _fail(error, Exit.START_AGAIN) if hosts.is_leader() else Exit.START_AGAIN
    except PeersMissing as error:
        # Kubernetes may take hours to replace a pod, and would count every wait for it as a failure.
        os._exit(_fail(error, Exit.START_AGAIN if "JOB_COMPLETION_INDEX" in os.environ else Exit.FAILED))
    except RunError as error:
        return _fail(error, Exit.FAILED)
    except KeyboardInterrupt:
        return _fail("Interrupted.", Exit.FAILED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit fails as well.
        return Exit.FAILED
    except Exception:
        print(without_secrets(traceback.format_exc()), end="", file=sys.stderr, flush=True)
        return Exit.FAILED


def run_and_exit() -> NoReturn:
    sys.stderr = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    raw = io.BufferedWriter(NeverFailing(sys.stderr.fileno(), "w", closefd=False))
    sys.stderr = io.TextIOWrapper(raw, sys.stderr.encoding, sys.stderr.errors, line_buffering=True)
    status = run(sys.argv[1:])
    if hosts.several() and status in (Exit.FAILED, Exit.BAD_INPUT):
        # An orderly exit waits for peers, who may be waiting for this process in a collective.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def _fail(message: object, status: Exit) -> Exit:
    print(without_secrets(f"meshrun: {message}"), file=sys.stderr, flush=True)
    return status
