import argparse
import json
import math
import sys
from collections.abc import Callable, Mapping

from ..common.errors import InputError
from ..configs import RunConfig
from ..configs.loading import overridden, read_tree
from ..configs.run import AMOUNTS, quantity_in
from ..journal.scaling import fit_to
from ..planner.chips import MOST_CHIPS, Chip, catalogue, catalogue_with, chip_named, parse_on
from ..planner.cluster import Cluster
from ..planner.question import Plan, Question
from ..planner.scaling.budget import Budget, Sizes, with_loss
from ..planner.scaling.fit import Fit
from ..planner.table import Plans
from .arguments import Commands, add_command, add_config, at_least, config_of, split_words
from .calibration import calibrated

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
        type=_quantity(AMOUNTS, "15T"),
        metavar="N",
        help="for the whole run's time and cost: 15T; by default run.tokens",
    )
    add("--keep-layout", action="store_true", help="judge the config's own mesh, microbatches and remat")
    add(
        "--deadline",
        type=_quantity(_DURATIONS, "30d or 12h"),
        metavar="TIME",
        help="find the fewest chips: 30d",
    )
    add(
        "--budget",
        type=_quantity(AMOUNTS, "250k", least=0.01),
        metavar="USD",
        help="find the fewest chips: 250k",
    )
    add(
        "--law",
        nargs="+",
        action="extend",
        metavar="RUN",
        help="what `forecast` takes or prints: adds the loss, and for a --budget chooses the size and tokens",
    )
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
    fit, plans, problems = fit_to(args.law) if args.law else None, [], []
    for chip, count in zip(chips, counts, strict=True):
        try:
            plan = _answer(config, chip, count, fit, args)
            plans.append(with_loss(plan, fit) if fit else plan)
        except InputError as error:
            problems.append(str(error))
    if not plans:
        raise InputError(" ".join(dict.fromkeys(problems)))
    print(json.dumps(plans if args.on[1:] else plans[0]) if args.json else Plans(plans))
    for problem in problems:  # The others are still worth comparing.
        print(f"meshrun: {problem}", file=sys.stderr)


def _tokens_of(config: RunConfig) -> int:
    if not config.run.steps:
        raise InputError(
            f"--deadline, --budget and --law need the run's tokens, and `plan` opens no data to count "
            f"{config.run.length}. Add --tokens; `meshrun data prepare` prints the size of each source."
        )
    return config.data.tokens_until(config.run.steps)


def _answer(config: RunConfig, chip: Chip, count: int, fit: Fit | None, args: argparse.Namespace) -> Plan:
    searching, deadline, budget = (
        args.deadline or args.budget,
        args.deadline or math.inf,
        args.budget or math.inf,
    )
    if fit and searching and not args.tokens:
        if count == MOST_CHIPS and not args.budget:
            raise InputError(
                f"With --deadline alone, say how many chips there are, as in --on {chip.name}:64."
            )
        name, overrides = split_words(args.words)
        limits = Budget(chip, count if count < MOST_CHIPS else None, budget, deadline, args.keep_layout)
        return limits.best(Sizes(overridden(read_tree(name), overrides)), fit)
    tokens = args.tokens or config.run.tokens or (_tokens_of(config) if searching or fit else None)
    question = Question(config, tokens, args.keep_layout)
    if searching:
        return question.smallest(chip, deadline, budget, count)
    return question.plan_on(Cluster.of(chip, count, args.slices))


def _quantity(units: Mapping[str, float], example: str, least: float = 1) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not (value := quantity_in(text.removeprefix("$"), units, least)):
            raise argparse.ArgumentTypeError(f"write it as {example}, not {text}")
        return value

    return parse
