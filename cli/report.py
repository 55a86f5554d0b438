import argparse
import sys

from ..journal.sweep import runs_in
from .arguments import Commands, add_command


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "report", run)
    parser.add_argument(
        "folders", nargs="+", metavar="RUN", help="a run folder, several to compare, or a sweep"
    )
    parser.add_argument("--out", default="report.html", metavar="FILE.html", help="report.html by default")
    parser.add_argument(
        "--loss", type=float, metavar="X", help="the loss to time; by default the lowest that all runs reach"
    )


def run(args: argparse.Namespace) -> None:
    """Write one HTML page, which opens offline, about one run or several."""
    from ..journal.report import write_report

    folders = [run for folder in args.folders for run in runs_in(folder)]
    print(f"Wrote {write_report(folders, args.out, args.loss)}.", file=sys.stderr)
