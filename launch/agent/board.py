"""Where the agents of one launch talk to each other, and to the user: `RUN/agents/LAUNCH/`.

    beats/PROCESS                         each agent's sign of life
    gone/PROCESS                          an agent that the job goes on without, until it deletes this
    orders                                what every worker should be doing; the leading agent writes it
    reports/ATTEMPT/PROCESS_STATUS_TIME   the end of a worker's log, once it has exited
    stop                                  a request to save and end
    outcome                               how the job ended
    kept                                  the hosts are to get new agents, so these must not give them up

A report's name says all that a decision needs, so one listing serves for a thousand hosts.
"""

import json
import os
import re
import time
import uuid
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ...common.errors import Exit, InputError
from ...common.paths import as_path, file_system, is_remote
from ...common.storage import children, fresh, make_folder, write_atomically
from ..launcher import Progress

BY_USER = "Stopped on request."
HOST_LOST = "The agent on "  # Begins the account of a host that has shut down or fallen silent.
_REQUEST_SECONDS = 10.0


class Beat(NamedTuple):
    host: str
    expires: float
    address: str = ""
    port: int = 0
    """Free a moment ago, in case this host is to coordinate."""


class Orders(NamedTuple):
    attempt: int
    coordinator: str
    action: Literal["run", "save", "kill"]
    members: list[int]
    leader: int
    tally: dict[str, Any]


class WorkerReport(NamedTuple):
    process: int
    status: int | None
    """Minus the signal's number after a signal; None if the agent killed the worker on orders."""
    time: float

    @property
    def name(self) -> str:
        return "_".join(map(json.dumps, self))

    @property
    def failed(self) -> bool:
        return self.status not in (None, Exit.FINISHED, Exit.START_AGAIN)


class Outcome(NamedTuple):
    status: int
    detail: str = ""


def new_launch() -> str:
    """A name for one set of agents. They never read what earlier ones left in the run folder."""
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + uuid.uuid4().hex[:6]


def checked_launch(name: object) -> str:
    """The name is read from run folders, which may be anyone's, and goes into paths and shell commands."""
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name, re.ASCII)):
        raise InputError(
            f"{name!r} is not the name of a launch. The run folder's record of its job is damaged: "
            "delete it once the job has ended."
        )
    return name


class Board:
    """Storage that fails is tried again for `patience` seconds: a hiccup must not end a job."""

    def __init__(self, run_dir: str, launch: str, patience: float = 0) -> None:
        self.run_dir, self._patience = run_dir, patience
        self.path = as_path(run_dir) / "agents" / checked_launch(launch)
        # A bucket takes one write a second to an object, and bills each request.
        self.poll_seconds = 1.5 if is_remote(run_dir) else 0.2

    def progress(self) -> Progress:
        orders = self.orders()
        beat = self.beat(orders.leader if orders else 0)
        if outcome := self.outcome():
            return Progress("ended", *outcome)
        if not beat:
            return Progress("queued", detail="the first host's agent has not started")
        if time.time() > beat.expires:  # No agent is left to say so.
            return Progress("ended", Exit.FAILED, f"{HOST_LOST}{beat.host} has fallen silent.")
        if not orders:
            return Progress("queued", detail="waiting for all hosts")
        gone = [beat.host for process in sorted(self.gone())[:4] if (beat := self.beat(process))]
        return Progress("running", detail=f"without {', '.join(gone)}" if gone else "")

    def request_stop(self, reason: str = BY_USER) -> None:
        if self.stop_reason() not in (BY_USER, reason):
            self._write("stop", reason)

    def stop_reason(self) -> str | None:
        """`BY_USER`, or the name of a host that is shutting down, in a sentence."""
        return self._read("stop")

    def end(self, outcome: Outcome) -> None:
        if not self.outcome():
            self._write("outcome", outcome)

    def outcome(self) -> Outcome | None:
        return (found := self._read("outcome")) and Outcome(*found)

    def keep_hosts(self) -> None:
        self._write("kept", True)

    def hosts_are_kept(self) -> bool:
        return bool(self._read("kept"))

    def post_orders(self, orders: Orders) -> None:
        self._write("orders", orders)

    def orders(self) -> Orders | None:
        return (found := self._read("orders")) and Orders(*found)

    def post_beat(self, process: int, beat: Beat) -> None:
        self._write(f"beats/{process}", beat)

    def beat(self, process: int) -> Beat | None:
        return (found := self._read(f"beats/{process}")) and Beat(*found)

    def present(self) -> set[int]:
        return set(map(int, self._names("beats")))

    def mark_gone(self, process: int) -> None:
        self._write(f"gone/{process}", time.time())

    def mark_back(self, process: int) -> None:
        self._retried(lambda _: fresh(self.path / f"gone/{process}").unlink(missing_ok=True))

    def gone(self) -> set[int]:
        return set(map(int, self._names("gone")))

    def post_report(self, attempt: int, report: WorkerReport, tail: str) -> None:
        self._write(f"reports/{attempt}/{report.name}", tail)

    def reports(self, attempt: int) -> list[WorkerReport]:
        return [WorkerReport(*map(json.loads, name.split("_"))) for name in self._names(f"reports/{attempt}")]

    def tail(self, attempt: int, report: WorkerReport) -> str:
        return self._read(f"reports/{attempt}/{report.name}") or ""

    def _names(self, folder: str) -> list[str]:
        paths = self._retried(lambda _: children(self.path / folder))
        return [path.name for path in paths if not path.name.startswith(".")]

    def _read(self, name: str) -> Any:
        path = self.path / name

        def read(seconds: float | None) -> Any:
            try:
                if is_remote(path):  # One request. Opening the file takes three, and one is a dearer listing.
                    return json.loads(file_system(path).cat_file(str(path), timeout=seconds))
                # NFS trusts its cache of a folder for up to a minute, unless it is opened.
                os.close(os.open(path.parent, os.O_RDONLY))
                return json.loads(path.read_bytes())
            except FileNotFoundError:
                return None

        return self._retried(read)

    def _write(self, name: str, value: Any) -> None:
        path, content = self.path / name, json.dumps(value).encode()

        def write(seconds: float | None) -> None:
            if is_remote(path):
                file_system(path).pipe_file(str(path), content, timeout=seconds)
            else:
                make_folder(path.parent)
                write_atomically(path, [content])

        self._retried(write)

    def _retried[T](self, operation: Callable[[float | None], T]) -> T:
        """Gives each try a time limit. gcsfs would wait a minute: long enough to be given up for lost."""
        deadline, seconds = time.monotonic() + self._patience, min(self._patience / 6, _REQUEST_SECONDS)
        while True:
            try:
                return operation(seconds or None)
            except Exception:  # The errors of gcsfs and google-auth share no narrower base.
                if time.monotonic() >= deadline:
                    raise
                time.sleep(self.poll_seconds)
                seconds = min(2 * seconds, self._patience)  # The link may be slow, and not stalled.
