import argparse
import json
import os
import shlex
from pathlib import Path

from ..common.run_files import LADDER, SWEEP_REPORT
from ..configs.loading import read_tree
from ..configs.sweeps import Grid, make_grid
from ..configs.sweeps.grid import blaming
from ..journal.sweep import Sweep
from ..launch.snapshot import SNAPSHOT_CONFIG, SWEEP_PATHS
from ..runtime import distributed, hosts
from ..runtime.console import clean_stdout, say
from ..runtime.environment import simulate_cpu_devices
from ..trainer.sweeps.loop import run_sweep
from .arguments import Commands, add_command, add_config, add_cpu_devices, add_grid, split_words
from .train import as_a_job


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "sweep", run)
    parser.epilog = "On a cluster, give the same --over or --ladder to `meshrun launch`."
    add_config(parser)
    add_grid(parser)
    parser.add_argument("--json", action="store_true", help="print the runs as JSON, best first")
    add_cpu_devices(parser)


def run(args: argparse.Namespace) -> None:
    """Train a grid of runs in run.dir and rank them, or resume that."""
    grid = grid_of(args)
    simulate_cpu_devices(args.cpu_devices)
    for point in grid.points if args.cpu_devices else ():
        with blaming(point.overrides):
            point.config.mesh_on(args.cpu_devices * distributed.expected_processes())
    with as_a_job(str(grid.dir)) as began, clean_stdout():
        sweep = run_sweep(grid, began)
    if not hosts.is_leader():
        return
    say(f"\n{sweep.table()}" if args.json else "")
    print(json.dumps(sweep.as_json(grid.dir), allow_nan=False) if args.json else sweep.table(), flush=True)
    _conclude(grid, sweep)


def grid_of(args: argparse.Namespace) -> Grid:
    name, overrides = split_words(args.words)
    launched = args.words[:1] == [SNAPSHOT_CONFIG] and "MESHRUN_SNAPSHOT" in os.environ
    paths = json.loads(Path(name).with_name(SWEEP_PATHS).read_bytes()) if launched else ()
    return make_grid(read_tree(name), overrides, args.over, args.ladder, paths)


def _conclude(grid: Grid, sweep: Sweep) -> None:
    for warning in sweep.warnings():
        say(f"meshrun: warning: {warning}")
    say(f"Wrote {grid.dir / SWEEP_REPORT}.")
    if grid.rule:
        larger = 2 * max(point.config.model.layers for point in grid.points)
        say(
            f"`meshrun forecast {shlex.quote(str(grid.dir))}` fits a law to these runs, and `meshrun train "
            f"{shlex.quote(str(grid.dir / LADDER))} model.layers={larger}` trains a larger one by the same rule."
        )
