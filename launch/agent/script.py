"""Bash that puts a snapshot on a host and starts the agent there. Each piece expects `set -eo pipefail`."""

import dataclasses
import json
import os
import shlex
from collections.abc import Sequence

from ..job import Job
from .lead import JOIN_SECONDS

_CACHE = "${XDG_CACHE_HOME:-$HOME/.cache}/meshrun"


def snapshot_folder(job: Job) -> str:
    """A bash word."""
    return f'"{_CACHE}/snapshots/{job.snapshot.digest}"'


def log_file(launch: str = "$MESHRUN_LAUNCH", process: int | str = "$MESHRUN_PROCESS") -> str:
    """A bash word for the file that holds the output of a host's agent and of all its workers."""
    return f'"{_CACHE}/logs/{launch}/{process}.log"'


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
    }
    return [*(f"--{name}={value}" for name, value in options.items() if value is not None), *job.arguments]


def start_script(job: Job, arguments: Sequence[str]) -> str:
    """Reads `secrets_input(job)` from standard input, starts the agent detached, and returns at once.

    The snapshot must be unpacked, and these set: MESHRUN_LAUNCH, from `new_launch` and the same on every host;
    MESHRUN_PROCESS; and MESHRUN_ADDRESS, unless the others reach the host by its name.
    """
    return f"""\
export MESHRUN_LAUNCH MESHRUN_PROCESS MESHRUN_ADDRESS
while IFS= read -r -d '' secret; do export "$secret"; done
log={log_file()}
mkdir -p "${{log%/*}}"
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
