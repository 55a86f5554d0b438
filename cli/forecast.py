import argparse
import json
import sys

from ..common.errors import InputError
from ..configs import load_config
from ..configs.families import CustomConfig
from ..corpus import load_tokenizer
from ..planner.counts import parameters
from ..planner.scaling.files import count_in
from ..planner.scaling.fit import summary
from .arguments import Commands, add_command, split_words

_PAGE = "forecast.html"


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "forecast", run)
    add = parser.add_argument
    add("paths", nargs="+", metavar="RUN", help="run folders, a sweep's folder, or a CSV file")
    add("--parameters", type=_count, metavar="N", help="of the run to forecast, embeddings included: 7B")
    add("--tokens", type=_count, metavar="D", help="that it trains on: 140B")
    add("--config", nargs="+", metavar="WORD", help="a config and its overrides, to count those two from")
    add("--out", metavar="FILE.html", help=f"the plot; {_PAGE} by default")
    add("--json", action="store_true", help="print an object, which `plan --law` takes")


def run(args: argparse.Namespace) -> None:
    """Fit a scaling law to runs, and predict the loss of a larger one."""
    from ..journal.report.forecast import write_forecast
    from ..journal.scaling import fit_to

    target, fit = _target(args), fit_to(args.paths)
    forecast = fit.forecast(*target)
    try:
        write_forecast(fit, forecast, args.out or _PAGE)
        written = f"Wrote {args.out or _PAGE}."
    except InputError as error:
        if args.out:
            raise
        written = f"No plot: {error}"  # The figures are still worth having.
    print(json.dumps(forecast) if args.json else "\n".join(summary(forecast)))
    print(*forecast["notes"], written, sep="\n", file=sys.stderr)


def _target(args: argparse.Namespace) -> tuple[float, float]:
    if not args.config:
        if not (args.parameters and args.tokens):
            raise InputError("Say which run to forecast: --parameters 7B --tokens 140B, or --config my.yaml.")
        return args.parameters, args.tokens
    if args.parameters:
        raise InputError("--config and --parameters both give the model's size. Keep one.")
    config = load_config(*split_words(args.config))
    if isinstance(config.model, CustomConfig):
        raise InputError(
            f"--config cannot count {config.model.family}. Give --parameters, as `train` prints them."
        )
    if not (args.tokens or config.run.steps):
        raise InputError(f"--config opens no data to count {config.run.length}. Add --tokens.")
    vocab_size = config.model.vocab_size or load_tokenizer(config.data).vocab_size
    size = parameters(config.with_keys("model", vocab_size=vocab_size).model)
    return size, args.tokens or config.data.tokens_until(config.run.steps)


def _count(text: str) -> float:
    if not (count := count_in(text)):
        raise argparse.ArgumentTypeError(f"write it as 7B, 140M or 1e9, not {text}")
    return count
