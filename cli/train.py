import argparse
import os

from ..trainer import train
from ..trainer.environment import simulate_cpu_devices
from .arguments import Commands, add_command, add_config, add_cpu_devices, config_of


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "train", run)
    add_config(parser)
    add_cpu_devices(parser)


def run(args: argparse.Namespace) -> None:
    """Train a model, or resume the run in run.dir."""
    config = config_of(args)
    if args.cpu_devices:
        config.mesh_on(args.cpu_devices * int(os.environ.get("MESHRUN_PROCESSES", 1)))
        simulate_cpu_devices(args.cpu_devices)
    train(config)
