"""The MODEL argument of `eval` and `sample`."""

import argparse

from ..configs import InputError, RunConfig
from ..configs.loading import config_from
from ..trainer.checkpoint.record import Saved, find_saved
from ..trainer.environment import simulate_cpu_devices
from .arguments import Parser, add_cpu_devices


def add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a run folder, or RUN/checkpoints/STEP")
    parser.add_argument(
        "words", nargs="*", default=[], metavar="key=value", help="overrides of the run's config"
    )
    add_cpu_devices(parser)


def model_of(args: argparse.Namespace) -> tuple[Saved, RunConfig]:
    saved = find_saved(args.model)
    # The mesh and the step were chosen for the devices that trained the model, which may not be these.
    values = {
        name: keys for name, keys in saved.config.to_dict().items() if name not in ("mesh", "step", "eval")
    }
    config = config_from(values, args.words)
    if config.model != saved.config.model or config.data.tokenizer != saved.config.data.tokenizer:
        raise InputError("The model and its tokenizer come with the checkpoint. Drop their overrides.")
    if args.cpu_devices:
        simulate_cpu_devices(args.cpu_devices)
    return saved, config
