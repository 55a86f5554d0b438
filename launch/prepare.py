"""From what a user typed to a Job."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from ..common.errors import InputError
from ..common.paths import as_path, is_remote
from ..common.plugins import is_plugin_name
from ..configs import RunConfig
from ..configs.loading import config_from, read_tree
from ..configs.sweeps import Grid
from ..journal.faults import AWS_SECRETS
from .job import Job, job_name
from .launcher import Launcher
from .receipts import COMPILED, compiled_name
from .restarts import RestartPolicy
from .site import Site, looks_secret
from .snapshot import SNAPSHOT_CONFIG, SWEEP_PATHS, take_snapshot

_FORWARDED = re.compile(r"(JAX|XLA|LIBTPU)_\w+|TPU_SKIP_MDS_QUERY", re.ASCII)
# Where each kind of storage is, for a config that names a path on it.
_OF_A_PLACE = {
    "s3://": ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "hf://": ("HF_ENDPOINT",),
}
_PATH_KEYS = ("model.init_from", "run.branch_from", "data.tokenizer", "data.chat_template", "data.cache")
# Each launcher sees to the run folder, and the other is each host's own.
_NOT_SHARED_INPUT = ("run.dir", "checkpoint.local_dir")


def make_job(
    command: str,
    name: str,
    overrides: Sequence[str],
    flags: Sequence[str],
    launcher: Launcher,
    site: Site,
    restart: RestartPolicy,
    grid: Grid | None = None,
) -> Job:
    """For a sweep, `flags` say what the `grid` is made of."""
    tree = read_tree(name)
    configs = [point.config for point in grid.points] if grid else [config_from(tree, overrides)]
    run_dir = str(grid.dir if grid else as_path(configs[0].run.dir))
    places = {place for config in configs for place in _places(config)}
    needed = {key for place in places for key in _OF_A_PLACE.get(place, ())}
    forwarded = {k: v for k, v in sorted(os.environ.items()) if _FORWARDED.fullmatch(k) or k in needed}
    secret_names = [*site.secrets, *filter(looks_secret, forwarded)]
    # Keys would override the hosts' own role, so a site that lists its secrets gets no others.
    if "s3://" in places and "secrets" not in site.model_fields_set:
        secret_names += AWS_SECRETS
    secrets = {key: os.environ[key] for key in secret_names if os.environ.get(key)}
    environment = {key: value for key, value in forwarded.items() if key not in secrets} | site.env
    derived = {COMPILED: compiled_name(run_dir)}
    if launcher.accelerators and launcher.accelerators.wanted:
        derived["MESHRUN_ACCELERATORS"] = "1"
    if secrets:
        derived["MESHRUN_SECRETS"] = " ".join(secrets)
    texts = dict.fromkeys(_texts([config.to_dict() for config in configs]))
    modules = [text.partition(":")[0] for text in texts if is_plugin_name(text)]
    extras = [*launcher.extras, *dict.fromkeys(extra for config in configs for extra in _extras(config))]
    folders = [*dict.fromkeys(folder for config in configs if (folder := config.eval.shipped_folder))]
    for folder in itertools.filterfalse(os.path.isdir, folders):
        raise InputError(f"eval.include_path={folder} is not a folder. Name one with tasks' YAML files.")
    snapshot = take_snapshot(yaml.safe_dump(tree, sort_keys=False), site, extras, modules, folders)
    absolute = [[*_absolute_paths(config)] for config in configs]
    if grid:  # The values stay as they were typed, since they name the runs' folders.
        snapshot = dataclasses.replace(
            snapshot, files={**snapshot.files, SWEEP_PATHS: json.dumps(absolute).encode()}
        )
    paths = {path: key for config in configs for path, key in _local_paths(config).items()}
    return Job(
        arguments=[
            command,
            SNAPSHOT_CONFIG,
            *overrides,
            *([f"run.dir={run_dir}"] if grid else absolute[0]),
            *flags,
        ],
        snapshot=snapshot,
        run_dir=run_dir,
        name=job_name(run_dir),
        processes=launcher.processes,
        environment=environment | derived,
        secrets=secrets,
        restart=restart,
        paths={} if command == "doctor" else paths,
    )


def smaller_sizes(config: RunConfig, launcher: Launcher, fewest: int, devices: int | None) -> tuple[int, ...]:
    """The numbers of processes, down to `fewest`, that suit the batch and the model."""
    most, group = launcher.processes, launcher.group
    if not group:
        raise InputError(
            "--min-processes: this scheduler replaces a lost host by itself. Leave the flag out."
        )
    if fewest > most:
        raise InputError(f"--min-processes {fewest} is more than the job's {most} processes.")
    each = devices // most if devices else 0
    sizes = [n for n in range(most - group, fewest - 1, -group) if config.works_on(n, n * each)]
    if fewest < most and not sizes:
        slices = f", in whole slices of {group}," if group > 1 else ""
        raise InputError(
            f"--min-processes {fewest}: no number of processes below {most}{slices} suits mesh={config.mesh} "
            f"and data.batch_size={config.data.batch_size}. Set an axis of the mesh to -1 if none is, take a batch "
            "that fewer processes divide, or allow fewer."
        )
    return tuple(sizes)


def _places(config: RunConfig) -> set[str]:
    return {text[: len("s3://")] for text in _texts(config.to_dict()) if is_remote(text)}


def _extras(config: RunConfig) -> list[str]:
    needs = {
        "wandb": config.log.wandb,
        "tensorboard": config.log.tensorboard,
        "quantise": config.step.precision in ("fp8", "int8", "fp4"),
        "eval": config.eval.tasks,
        "s3": "s3://" in _places(config),
    }
    return [extra for extra, needed in needs.items() if needed]


def _absolute_paths(config: RunConfig) -> Iterator[str]:
    """Overrides for the paths that are relative to this working directory, which the hosts don't start in."""
    given = config.to_keys()
    for key, value in _anchored(config).to_keys().items():
        if value != given[key] or (value and key == "model.init_from"):  # Loading has anchored that one.
            yield f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def _anchored(config: RunConfig) -> RunConfig:
    run, tokenizer = config.run, config.data.tokenizer
    config = config.model_copy(update={"data": config.data.anchored()})
    if tokenizer not in ("bytes", "chars") and not is_remote(tokenizer) and as_path(tokenizer).exists():
        config = config.with_keys("data", tokenizer=str(as_path(tokenizer)))
    if (tasks := config.eval.include_path) and not config.eval.shipped_folder:
        config = config.with_keys("eval", include_path=str(as_path(tasks)))
    parent = run.branch_from and str(as_path(run.branch_from))
    return config.with_keys("run", dir=str(as_path(run.dir)), branch_from=parent)


def _local_paths(config: RunConfig) -> dict[str, str]:
    config = _anchored(config)
    keys, data = config.to_keys(), config.data
    named = [
        *(("data.train", source.path) for source in data.train_sources),
        *(("data.eval", source.path) for source in data.eval_sources),
        *((key, keys[key] or "") for key in _PATH_KEYS),
        # Any other key may hold a path too, such as a task's options.
        *(
            (key, text)
            for key, value in keys.items()
            for text in _texts(value)
            if key not in _NOT_SHARED_INPUT and text.strip("/") and os.path.exists(text)
        ),
    ]
    paths: dict[str, str] = {}
    for key, text in named:
        if os.path.isabs(text):
            paths.setdefault(text, key)
    return paths


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
