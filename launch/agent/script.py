"""Bash that puts a snapshot on a host and starts the agent there. Each piece expects `set -eo pipefail`."""

import dataclasses
import json
import os
import shlex
from collections.abc import Sequence

from ..job import Job
from .board import checked_launch
from .lead import JOIN_SECONDS

_CACHE = "${XDG_CACHE_HOME:-$HOME/.cache}/meshrun"


def snapshot_folder(job: Job) -> str:
    """A bash word."""
    return f'"{_CACHE}/snapshots/{job.snapshot.digest}"'


def log_file(launch: str, process: int) -> str:
    """A bash word for the file that holds the output of a host's agent and of all its workers."""
    return f'"{_CACHE}/logs/{checked_launch(launch)}/{process}.log"'


def unpack_script(job: Job) -> str:
    """Unpacks `job.snapshot.archive` from standard input, whole or not at all. Hosts may share a home."""
    return f"""\
snapshot={snapshot_folder(job)}
mkdir -p "${{snapshot%/*}}"
draft=$(mktemp -d "$snapshot.XXXXXX")
tar -xzmf - -C "$draft"
mv -T "$draft" "$snapshot" 2>/dev/null || {{ rm -r "$draft"; test -d "$snapshot"; }}
"""


def agent_arguments(
    job: Job,
    *,
    port: int | None = None,
    hosts: Sequence[str] = (),
    join_seconds: float = JOIN_SECONDS,
    slices: bool = False,
    on_end: str | None = None,
    on_end_delay: float | None = None,
) -> list[str]:
    """For `start_script`. `Assignment` explains the options."""
    options = {
        "run-dir": job.run_dir,
        "processes": job.processes,
        "restart": json.dumps(dataclasses.asdict(job.restart)),
        "join-seconds": join_seconds,
        # A host that is wrongly given up for lost costs a job that can shrink only a restart.
        "silence-seconds": 20 if job.restart.smaller else 60,
        "slices": slices or None,
        "port": port,
        "hosts": " ".join(hosts) or None,
        "on-end": on_end,
        "on-end-delay": on_end_delay,
    }
    return [*(f"--{name}={value}" for name, value in options.items() if value is not None), *job.arguments]


def start_script(job: Job, arguments: Sequence[str]) -> str:
    """Reads `secrets_input(job)` from standard input, starts the agent detached, and returns at once.

    The snapshot must be unpacked, and these set: MESHRUN_LAUNCH, from `new_launch` and the same on every host;
    MESHRUN_PROCESS; and MESHRUN_ADDRESS, unless the others reach the host by its name.
    """
    # After a broken connection gcloud runs the command again, with the input used up.
    arrived = "".join(f': "${{{name}:?did not reach this host}}"\n' for name in job.secrets)
    # setsid stays in the login's systemd scope, where a shutdown sends SIGHUP with the SIGTERM that saves.
    return f"""\
export MESHRUN_LAUNCH MESHRUN_PROCESS MESHRUN_ADDRESS
while IFS= read -r -d '' secret; do export "$secret"; done
{arrived}log="{_CACHE}/logs/$MESHRUN_LAUNCH/$MESHRUN_PROCESS.log"
mkdir -p "${{log%/*}}"
trap '' HUP
setsid --fork {start_command(job)} agent --log="$log" \\
  {" \\\n  ".join(map(shlex.quote, arguments))} \\
  </dev/null >>"$log" 2>&1
"""


def start_command(job: Job) -> str:
    """What stands for `meshrun` on a host that has the snapshot."""
    variables = shlex.join(f"{name}={value}" for name, value in job.environment.items())
    return f"env {variables} bash {snapshot_folder(job)}/start.sh"


def secrets_input(job: Job) -> bytes:
    return b"".join(os.fsencode(f"{name}={value}\0") for name, value in job.secrets.items())
