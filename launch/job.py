"""What to run, apart from where. Every launcher renders the same `Job`."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..common.errors import InputError
from .restarts import RestartPolicy
from .snapshot import Snapshot


@dataclass(frozen=True)
class Job:
    """One command, run by several processes that find each other through their environment."""

    arguments: Sequence[str]
    """Those of `meshrun`, such as `train @snapshot run.steps=5`. No shell may interpret them."""
    snapshot: Snapshot
    run_dir: str
    """Absolute, or in a bucket. Every host sees it."""
    name: str = "meshrun"
    """Lower-case letters, digits and hyphens, at most 30, starting with a letter: every scheduler takes that."""
    processes: int = 1
    """In all, over every host."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Added to each process's environment."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added too, but never by way of a script, a manifest, a command line or a file."""
    restart: RestartPolicy = field(default_factory=RestartPolicy)
    paths: Mapping[str, str] = field(default_factory=dict)
    """The other files, folders and globs outside buckets that the hosts need, each with its config key."""

    def __post_init__(self) -> None:
        if self.processes < 1:
            raise InputError(f"--processes is {self.processes}. A job needs at least 1.")

    def hidden_accelerators(self, *, tpus: bool) -> list[str]:
        """Warnings of variables that suit a laptop, and would waste a cluster."""
        warnings, first = [], self.environment.get("JAX_PLATFORMS", "").partition(",")[0]
        hidden = first not in ("", "tpu") if tpus else first in ("cpu", "tpu")
        if hidden:
            warnings.append("JAX_PLATFORMS goes to the hosts, and keeps them off their chips. Unset it.")
        if tpus and "TPU_SKIP_MDS_QUERY" in self.environment:
            warnings.append(
                "TPU_SKIP_MDS_QUERY goes to the hosts, and hides their slice from them. Unset it."
            )
        return warnings


def job_name(run_dir: str) -> str:
    """Readable, and different for different folders of the same name."""
    words = "-".join(re.findall("[a-z0-9]+", run_dir.rpartition("/")[2].lower()))
    return f"run-{words}"[:23].rstrip("-") + "-" + hashlib.sha256(os.fsencode(run_dir)).hexdigest()[:6]


def worker_environment(host: int, members: Sequence[int], coordinator: str) -> dict[str, str]:
    """A host keeps its number while the job shrinks and grows. Its process does not."""
    return {
        "MESHRUN_COORDINATOR": coordinator,
        "MESHRUN_PROCESSES": str(len(members)),
        "MESHRUN_PROCESS": str(members.index(host)),
        "MESHRUN_HOST": str(host),
    }
