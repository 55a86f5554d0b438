"""From what a user typed to a Job."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence

import yaml

from ..common.errors import InputError
from ..common.paths import as_path
from ..configs import RunConfig
from ..configs.loading import config_from, read_tree
from .job import Job
from .launcher import Launcher
from .restarts import RestartPolicy
from .site import Site, looks_secret
from .snapshot import SNAPSHOT_CONFIG, take_snapshot

_FORWARDED = re.compile(r"(JAX|XLA|LIBTPU)_\w+|TPU_SKIP_MDS_QUERY", re.ASCII)


def make_job(
    command: str,
    name: str,
    overrides: Sequence[str],
    flags: Sequence[str],
    launcher: Launcher,
    site: Site,
    restart: RestartPolicy,
) -> Job:
    tree = read_tree(name)
    config = config_from(tree, overrides)
    run_dir = str(as_path(config.run.dir))
    forwarded = {key: value for key, value in sorted(os.environ.items()) if _FORWARDED.fullmatch(key)}
    secret_names = [*site.secrets, *filter(looks_secret, forwarded)]
    secrets = {key: os.environ[key] for key in secret_names if os.environ.get(key)}
    environment = {key: value for key, value in forwarded.items() if key not in secrets} | site.env
    return Job(
        arguments=[command, SNAPSHOT_CONFIG, *overrides, *_absolute_paths(config), *flags],
        snapshot=take_snapshot(yaml.safe_dump(tree, sort_keys=False), site, launcher.extras),
        run_dir=run_dir,
        name=_job_name(run_dir),
        processes=launcher.processes,
        environment=environment | ({"MESHRUN_SECRETS": " ".join(secrets)} if secrets else {}),
        secrets=secrets,
        restart=restart,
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


def _absolute_paths(config: RunConfig) -> Iterator[str]:
    """Overrides for the paths that are relative to this working directory, which the hosts don't start in."""
    given = config.to_keys()
    anchored = config.model_copy(update={"data": config.data.anchored()}).to_keys()
    tokenizer = config.data.tokenizer
    is_file = tokenizer not in ("bytes", "chars") and as_path(tokenizer).exists()
    for key in ["run.dir", "run.branch_from", *(["data.tokenizer"] if is_file else [])]:
        anchored[key] = given[key] and str(as_path(given[key]))
    for key, value in anchored.items():
        if value != given[key] or (value and key == "model.init_from"):  # Loading has anchored that one.
            yield f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"


def _job_name(run_dir: str) -> str:
    """Readable, and different for different folders of the same name."""
    words = "-".join(re.findall("[a-z0-9]+", run_dir.rpartition("/")[2].lower()))
    return f"run-{words}"[:23].rstrip("-") + "-" + hashlib.sha256(os.fsencode(run_dir)).hexdigest()[:6]
