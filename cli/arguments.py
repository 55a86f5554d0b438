"""Arguments that several commands take."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..common.errors import InputError
from ..common.paths import is_remote
from ..configs import RunConfig, load_config
from ..launch.snapshot import SNAPSHOT_CONFIG

type Commands = argparse._SubParsersAction

MODEL_HELP = "a run folder, RUN/checkpoints/STEP, or a Hugging Face folder or name"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def add_command(commands: Commands, name: str, run: Callable[[argparse.Namespace], int | None]) -> Parser:
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Lets overrides stand before, between and after flags, which argparse can't do below a subcommand."""
    args, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(args, "words") or any(word.startswith("-") for word in rest)):
        hint = "Config keys take no dashes: model.layers=2" if any("." in word for word in rest) else ""
        parser.error(f"Unknown arguments: {' '.join(rest)}. {hint}".rstrip(". "))
    if rest:
        args.words += rest
    return args


def add_config(parser: Parser) -> None:
    help_text = "a YAML file or a preset (quickstart by default), then overrides"
    parser.add_argument("words", nargs="*", metavar="[CONFIG] key=value", help=help_text)


def split_words(words: Sequence[str]) -> tuple[str, Sequence[str]]:
    """The config's name and its overrides."""
    if words and words[0] == SNAPSHOT_CONFIG and "MESHRUN_SNAPSHOT" in os.environ:
        return os.path.join(os.environ["MESHRUN_SNAPSHOT"], "config.yaml"), words[1:]
    if words and ("=" not in words[0] or os.path.isfile(words[0]) or is_remote(words[0])):
        return words[0], words[1:]
    return "quickstart", words


def config_of(args: argparse.Namespace) -> RunConfig:
    return load_config(*split_words(args.words))


def add_grid(parser: Parser) -> None:
    parser.add_argument(
        "--over",
        action="append",
        default=[],
        metavar="KEY=[VALUES]",
        help="sweep over these values of a key; several make a grid",
    )
    parser.add_argument(
        "--ladder", metavar="[DEPTHS]", help="sweep over sizes of the model, for `meshrun forecast`"
    )


def add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("words", nargs="*", default=[], metavar="key=value", help="overrides of its config")
    add_ema(parser)
    add_cpu_devices(parser)


def add_ema(parser: Parser) -> None:
    parser.add_argument("--ema", action="store_true", help="use the run's moving average of its weights")


def add_cpu_devices(parser: Parser) -> None:
    parser.add_argument("--cpu-devices", type=at_least(1), metavar="N", help="simulate N devices on the CPU")


def at_least[T: (int, float)](low: T) -> Callable[[str], T]:
    def number(text: str) -> T:
        if not (value := type(low)(text)) >= low:
            raise argparse.ArgumentTypeError(f"must be {low} or more, not {text}")
        return value

    return number
