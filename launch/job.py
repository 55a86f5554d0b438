"""What to run, apart from where. Every launcher renders the same `Job`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..configs.errors import InputError
from .snapshot import Snapshot


@dataclass(frozen=True)
class RestartPolicy:
    """How often a failed job starts again. Exit status 75 is no failure, and 2 is never retried."""

    max_restarts: int = 3
    first_delay: float = 1.0
    longest_delay: float = 60.0

    def __post_init__(self) -> None:
        if self.max_restarts < 0:
            raise InputError(f"--max-restarts is {self.max_restarts}. Use 0 or more; 0 never restarts.")

    def delay(self, failures: int) -> float:
        """Seconds to wait, doubling with each failure after the first."""
        return min(self.first_delay * 2 ** max(failures - 1, 0), self.longest_delay)


@dataclass(frozen=True)
class Restart:
    """Why a job is about to start again."""

    attempt: int
    """The attempt that has ended, counted from 1."""
    process: int
    """The first process to fail, or to ask for a restart."""
    status: int
    """Its exit status; minus the signal's number if it was killed."""
    delay: float


@dataclass(frozen=True)
class Job:
    """One command, run by several processes that find each other through their environment."""

    arguments: Sequence[str]
    """Those of `meshrun`, such as `train @snapshot run.steps=5`. No shell may interpret them."""
    snapshot: Snapshot
    run_dir: str
    """Absolute, or `gs://`. Every host sees it."""
    name: str = "meshrun"
    """Lower-case letters, digits and hyphens, at most 30, starting with a letter: every scheduler takes that."""
    processes: int = 1
    """In all, over every host."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Added to each process's environment."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added too, but never by way of a script, a manifest, a command line or a file."""
    restart: RestartPolicy = RestartPolicy()

    def __post_init__(self) -> None:
        if self.processes < 1:
            raise InputError(f"--processes is {self.processes}. A job needs at least 1.")

    def worker_environment(self, process: int, coordinator: str) -> dict[str, str]:
        return {
            **self.environment,
            "MESHRUN_COORDINATOR": coordinator,
            "MESHRUN_PROCESSES": str(self.processes),
            "MESHRUN_PROCESS": str(process),
        }
