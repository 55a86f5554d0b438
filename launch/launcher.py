"""What every launcher offers. The scheduler that the user already has does the scheduling."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

from ..configs.section import Section
from .job import Job

# What a launcher needs to find its job again. It is stored in the run folder as JSON, so it holds no secret.
type Handle = dict[str, Any]
type Command = Literal["status", "logs", "stop"]


class Progress(NamedTuple):
    state: Literal["queued", "running", "ended", "unknown"]
    status: int | None = None
    """The job's exit status, once it has ended."""
    detail: str = ""
    """Why it waits, or which host ended it and how."""


class Accelerators(NamedTuple):
    """What a job asks its scheduler for."""

    wanted: bool
    chip: str | None = None
    """The planner's name for it, where the settings tell."""
    flag: str = ""
    """How to ask for some, such as `--gpus 8`."""


class Launcher[S: Section](ABC):
    """Each field of `Settings` is both a key in the site file and a flag; the docstrings are their help."""

    Settings: ClassVar[type[Section]]
    extras: ClassVar[tuple[str, ...]] = ()
    """Of meshrun, which the hosts always need."""
    sees_local_files: ClassVar[bool] = True
    """Whether a local path means the same on the hosts, so that data and run folder can be checked here."""
    default_restarts: ClassVar[int] = 3
    """For `--max-restarts`."""

    def __init__(self, settings: S) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def processes(self) -> int: ...

    @property
    def devices(self) -> int | None:
        """Of all processes together, where the settings tell."""
        return None

    @property
    def accelerators(self) -> Accelerators | None:
        """None where the job takes whatever its hosts have."""
        return None

    def hosts_see(self, path: str) -> bool:
        """Whether an absolute local path can mean something on the hosts."""
        return self.sees_local_files

    @property
    def group(self) -> int | None:
        """How many processes the job loses together when it shrinks. None if it cannot."""
        return 1

    def check(self, job: Job) -> list[str]:
        """Raises InputError for what the scheduler would refuse, and returns warnings. Creates nothing."""
        return []

    def risk(self, command: Command, handle: Handle) -> str | None:
        """What harm the command could do if a stranger wrote the settings and the handle, to follow "would"."""
        return None

    @abstractmethod
    def render(self, job: Job) -> str:
        """Just what `submit` would submit, fit to be edited and submitted by hand."""

    @abstractmethod
    def submit(self, job: Job) -> Handle: ...

    @abstractmethod
    def progress(self, handle: Handle, seconds: float) -> Progress:
        """`unknown` if the scheduler doesn't answer within that time."""

    @abstractmethod
    def logs(self, handle: Handle, process: int) -> str:
        """What that process has printed so far."""

    @abstractmethod
    def stop(self, handle: Handle) -> None:
        """Has the job save and end, without a restart, and frees what it holds. May return before it has."""
