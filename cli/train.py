import argparse
import contextlib
import faulthandler
import signal
import traceback
from collections.abc import Iterator

import psutil

from ..common.errors import InputError, RunError
from ..common.paths import as_path, is_remote
from ..journal import RunFolder
from ..journal.faults import record_fault
from ..runtime import distributed, hosts
from ..runtime.environment import simulate_cpu_devices
from ..trainer import Stopped
from ..trainer.run import train_since
from .arguments import Commands, add_command, add_config, add_cpu_devices, config_of

_STDERR = 2


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "train", run)
    add_config(parser)
    add_cpu_devices(parser)


def run(args: argparse.Namespace) -> None:
    """Train a model, or resume the run in run.dir."""
    config = config_of(args)
    if args.cpu_devices:
        simulate_cpu_devices(args.cpu_devices)
        config.mesh_on(args.cpu_devices * distributed.expected_processes())
    with as_a_job(config.run.dir) as began:
        train_since(config, began)


@contextlib.contextmanager
def as_a_job(run_dir: str) -> Iterator[float]:
    """Gives the time at which the process began, and leaves its error where a launcher looks."""
    faulthandler.enable(_STDERR)
    faulthandler.register(signal.SIGUSR2, _STDERR)  # A launcher asks a frozen process for its stacks.
    try:
        yield psutil.Process().create_time()
    except Exception as error:
        present = is_remote(run_dir) or as_path(run_dir).exists()  # It may have been moved.
        if hosts.launched() and present and not isinstance(error, Stopped):
            explained = isinstance(error, InputError | RunError)
            record_fault(RunFolder(run_dir), str(error) if explained else traceback.format_exc())
        raise
