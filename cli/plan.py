import argparse
import json
import math
import re
import sys
from collections.abc import Callable, Mapping

from ..common.errors import InputError
from ..planner.chips import Chip, catalogue, catalogue_with, chip_named, parse_on
from ..planner.cluster import Cluster
from ..planner.question import Plan, Question
from ..planner.table import Plans
from .arguments import Commands, add_command, add_config, at_least, config_of
from .calibration import calibrated

_AMOUNTS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_DURATIONS = {"": 86_400, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "plan", run)
    add_config(parser)
    add = parser.add_argument
    add(
        "--on",
        required=True,
        action="append",
        metavar="CHIP:COUNT",
        help="such as h100:512; repeat it to compare",
    )
    add("--slices", type=at_least(1), metavar="N", help="of TPUs; by default, as few as hold the chips")
    add(
        "--tokens",
        type=_quantity(_AMOUNTS, "15T"),
        metavar="N",
        help="for the whole run's time and cost: 15T",
    )
    add("--keep-layout", action="store_true", help="judge the config's own mesh, microbatches and remat")
    add(
        "--deadline",
        type=_quantity(_DURATIONS, "30d or 12h"),
        metavar="TIME",
        help="find the fewest chips: 30d",
    )
    add("--budget", type=_quantity(_AMOUNTS, "250k"), metavar="USD", help="find the fewest chips: 250k")
    add("--assume", action="append", default=[], metavar="FIGURE=VALUE", help="such as usd_per_hour=2.2")
    add("--hardware", metavar="FILE", help="chips or clusters of your own, in YAML")
    add(
        "--calibrate",
        action="append",
        default=[],
        metavar="PATH",
        help="`doctor --json`'s output, or a pilot run",
    )
    add("--json", action="store_true", help="print an object, or a list of them for several --on")


def run(args: argparse.Namespace) -> None:
    """Estimate a run's layout, memory, time, cost and energy, without the hardware."""
    searching = bool(args.deadline or args.budget)
    if searching and args.slices:
        raise InputError("--deadline and --budget choose the chips and their slices. Leave --slices out.")
    config, known = config_of(args).sized(), catalogue_with(args.hardware) if args.hardware else catalogue()
    names, counts = zip(*(parse_on(text, searching) for text in args.on), strict=True)
    assumed = {key: value for key, _, value in (text.partition("=") for text in args.assume)}
    chips = [chip_named(name, known).changed(assumed, "--assume") for name in names]
    for path in args.calibrate:
        chips = calibrated(chips, path)
    tokens = args.tokens or (config.run.steps * config.data.tokens_per_step if searching else None)
    question, plans, problems = Question(config, tokens, args.keep_layout), [], []
    for chip, count in zip(chips, counts, strict=True):
        try:
            plans.append(_answer(question, chip, count, args))
        except InputError as error:
            problems.append(str(error))
    if not plans:
        raise InputError(" ".join(dict.fromkeys(problems)))
    print(json.dumps(plans if args.on[1:] else plans[0]) if args.json else Plans(plans))
    for problem in problems:  # The others are still worth comparing.
        print(f"meshrun: {problem}", file=sys.stderr)


def _answer(question: Question, chip: Chip, count: int, args: argparse.Namespace) -> Plan:
    if args.deadline or args.budget:
        return question.smallest(chip, args.deadline or math.inf, args.budget or math.inf, count)
    return question.plan_on(Cluster.of(chip, count, args.slices))


def _quantity(units: Mapping[str, float], example: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        match = re.fullmatch(r"\$?(\d+\.?\d*(?:e\d\d?)?)([a-z]?)", text.lower().replace("_", ""))
        if not (match and match[2] in units and 1 <= float(match[1]) * units[match[2]] <= 1e20):
            raise argparse.ArgumentTypeError(f"write it as {example}, not {text}")
        return float(match[1]) * units[match[2]]

    return parse
