import argparse
import functools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

from ..common.errors import Exit, InputError
from ..configs import RunConfig
from ..journal import RunFolder
from ..journal.faults import first_fault
from ..journal.lock import wait_until_free
from ..journal.sweep import check_is_no_sweep
from ..launch import LAUNCHERS, launcher_class
from ..launch.job import Job
from ..launch.launcher import Launcher
from ..launch.local import Local
from ..launch.preflight import check_accelerators, check_memory, check_paths
from ..launch.prepare import make_job, smaller_sizes
from ..launch.receipts import retire_compiled_name
from ..launch.record import Launch, load_launch, place_for_record
from ..launch.restarts import RestartPolicy
from ..launch.site import DEFAULT_SITE, load_site, validated
from ..trainer.plan import plan_run
from ..trainer.sweeps.survey import survey
from .arguments import (
    Commands,
    Parser,
    add_config,
    add_cpu_devices,
    add_grid,
    at_least,
    config_of,
    split_words,
)
from .sweep import grid_of
from .watch import follow

_SETTING = "setting_"


def add_to(commands: Commands) -> None:
    parent = commands.add_parser("launch", help="Start a job on this machine or on a cluster.")
    launchers = parent.add_subparsers(required=True)
    for kind in LAUNCHERS:
        launcher = launcher_class(kind)
        parser = launchers.add_parser(kind, help=launcher.__doc__, description=launcher.__doc__)
        parser.set_defaults(run=functools.partial(run, kind))
        add_config(parser)
        add_grid(parser)
        for name, field in launcher.Settings.model_fields.items():
            _add_setting(parser, name, field.annotation, field.description or "")
        parser.add_argument("--site", metavar="FILE", help=f"site settings; by default {DEFAULT_SITE}")
        parser.add_argument("--dry-run", action="store_true", help="print what would be submitted")
        parser.add_argument("--wait", action="store_true", help="follow the job, and exit with its status")
        parser.add_argument("--doctor", action="store_true", help="run `meshrun doctor`, not `train`")
        parser.add_argument(
            "--max-restarts",
            type=at_least(0),
            default=launcher.default_restarts,
            metavar="N",
            help="how many failures to start again after; %(default)s by default",
        )
        parser.add_argument(
            "--min-processes", type=at_least(1), metavar="N", help="go on with so few if hosts are lost"
        )
        parser.add_argument(
            "--ignore-memory", action="store_true", help="launch a job that the planner says cannot fit"
        )
        add_cpu_devices(parser)


def run(kind: str, args: argparse.Namespace) -> int:
    grid = grid_of(args) if args.over or args.ladder is not None else None
    configs, site = (
        [point.config for point in grid.points] if grid else [config_of(args)],
        load_site(args.site),
    )
    if grid and args.doctor:
        raise InputError("--doctor checks the hosts, and trains no sweep. Leave out --over and --ladder.")
    launcher = launcher_class(kind)
    launcher = launcher(
        validated(launcher.Settings, getattr(site, kind, {}) | _flags(launcher, args), f"launch {kind}")
    )
    job = make_job(
        "doctor" if args.doctor else "sweep" if grid else "train",
        *split_words(args.words),
        flags=[
            *(f"--over={values}" for values in args.over),
            *([f"--ladder={args.ladder}"] if args.ladder else []),
            *(["--cpu-devices", str(args.cpu_devices)] if args.cpu_devices else []),
        ],
        launcher=launcher,
        site=site,
        restart=RestartPolicy(0) if args.doctor else _policy(configs, launcher, args),
        grid=grid,
    )
    for warning in dict.fromkeys(_warnings(configs, job, launcher, args)):
        print(f"meshrun: warning: {warning}", file=sys.stderr)
    if args.dry_run:
        print(launcher.render(job).rstrip("\n"))
        return Exit.FINISHED

    folder = RunFolder(job.run_dir)
    _check_free(folder)
    if launcher.sees_local_files and grid:  # Tokenises here, before anything is paid for.
        survey(grid)
    elif launcher.sees_local_files and not args.doctor:
        check_is_no_sweep(folder)
        plan_run(configs[0])
    record, began = place_for_record(folder, launcher), time.time()
    launch = Launch(kind, launcher, launcher.submit(job), began)
    launch.save(record)
    retire_compiled_name(job.run_dir)
    if isinstance(launcher, Local):
        return launcher.run(job, launch.handle)
    print(f"Launched {job.name}. `meshrun status`, `logs` and `stop` take {folder.path}.", file=sys.stderr)
    return _wait(launch, folder) if args.wait else Exit.FINISHED


def _policy(configs: Sequence[RunConfig], launcher: Launcher, args: argparse.Namespace) -> RestartPolicy:
    """Also refuses a config that cannot train on these hosts."""
    devices = args.cpu_devices * launcher.processes if args.cpu_devices else launcher.devices
    sizes: list[set[int]] = []
    for config in configs:
        config.data.require_train()
        if devices:
            config.mesh_on(devices)
        else:
            config.check_hosts(launcher.processes)
        sizes.append(
            {*smaller_sizes(config, launcher, args.min_processes, devices)} if args.min_processes else set()
        )
    smaller = tuple(sorted(set.intersection(*sizes), reverse=True))
    return RestartPolicy(args.max_restarts, smaller=smaller, group=launcher.group or 1)


def _warnings(
    configs: Sequence[RunConfig], job: Job, launcher: Launcher, args: argparse.Namespace
) -> Iterator[str]:
    """Also refuses a job that cannot work."""
    yield from job.snapshot.warnings
    yield from launcher.check(job)
    if not args.cpu_devices:
        yield from check_accelerators(launcher)
    for config in () if args.doctor else configs:
        yield from check_paths(config, job, launcher)
        if not args.cpu_devices:
            yield from check_memory(config, launcher, may_refuse=not args.ignore_memory)


def _check_free(folder: RunFolder) -> None:
    earlier = load_launch(folder)
    if earlier and (state := earlier.progress(10).state) in ("queued", "running"):
        raise InputError(
            f"{folder.path} already has a {state} job. `meshrun stop` it, or set another run.dir."
        )
    wait_until_free(folder)


def _wait(launch: Launch, folder: RunFolder) -> int:
    ending = follow(launch, process=0, out=sys.stderr)
    if ending.status not in (Exit.FINISHED, Exit.START_AGAIN):
        if fault := first_fault(folder, since=launch.time):
            print(f"meshrun: the first error was on {fault.host}:\n{fault.error.rstrip()}", file=sys.stderr)
        print(
            f"meshrun: the job ended with status {ending.status}. {ending.detail}".rstrip(), file=sys.stderr
        )
    return Exit.FAILED if ending.status is None else ending.status


def _kind_of(annotation: Any) -> Any:
    kinds = [get_origin(each) or each for each in (annotation, *get_args(annotation))]
    return next((kind for kind in kinds if kind in (bool, tuple, dict)), str)


def _add_setting(parser: Parser, name: str, annotation: Any, help_text: str) -> None:
    kind = _kind_of(annotation)
    options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    if kind is not bool:
        options = {
            "action": "store" if kind is str else "append",
            "metavar": "KEY=VALUE" if kind is dict else name.upper(),
        }
    parser.add_argument(
        f"--{name.replace('_', '-')}", dest=_SETTING + name, help=help_text.replace("%", "%%"), **options
    )


def _flags(launcher: type[Launcher], args: argparse.Namespace) -> dict[str, Any]:
    given = {}
    for name, field in launcher.Settings.model_fields.items():
        if (value := getattr(args, _SETTING + name)) is not None:
            given[name] = (
                dict(item.partition("=")[::2] for item in value)
                if _kind_of(field.annotation) is dict
                else value
            )
    return given
