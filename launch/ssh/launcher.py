"""Plain hosts. ssh only starts their agents and fetches logs; all else goes through the run folder."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ...common.errors import Exit, InputError, RunError
from ...common.paths import is_remote, user_cache
from ...configs.section import Section, Size, Text
from ...journal import RunFolder
from ..agent.board import Board, Outcome, new_launch
from ..agent.script import agent_arguments, log_file
from ..job import Job
from ..launcher import Command, Handle, Launcher, Progress
from ..processes import run_tool
from ..receipts import retire_compiled_name
from ..record import Launch
from .hosts import checked_hosts, is_address, read_host_file
from .script import ssh_script

# Hosts have installed what they need before any agent starts, so an agent has only to import.
_JOIN_SECONDS = 120
_LOG_SECONDS = 600
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=5", "ServerAliveCountMax=3")


class SshSettings(Section):
    hosts: tuple[Text, ...] = ()
    """Each HOST, USER@HOST or an alias from ~/.ssh/config, with commas between. The first coordinates."""
    host_file: Text | None = None
    """A file with one host on each line, in place of `hosts`."""
    address: Text | None = None
    """At which the others reach the first host. By default, that at which ssh reached it."""
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The coordinator's. By default a free one."""
    option: tuple[Text, ...] = ()
    """For `ssh -o`, such as IdentityFile=~/.ssh/cluster."""
    parallel: Size = 32
    """How many connections to open at once."""

    @model_validator(mode="before")
    @classmethod
    def _resolve_hosts(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """The run folder then records the hosts, and `logs` doesn't depend on a file that may change."""
        rest = dict(given)
        hosts, file = rest.pop("hosts", None), rest.pop("host_file", None)
        if file and info.context == "stored":
            raise InputError("a record lists its hosts, and names no host file")
        if bool(hosts) == bool(file):
            raise InputError("give either --hosts or --host-file, here or under `ssh` in the site file")
        return rest | {
            "hosts": read_host_file(str(file)) if file else [hosts] if isinstance(hosts, str) else hosts
        }

    @field_validator("hosts")
    @classmethod
    def _plain_hosts(cls, entries: tuple[str, ...]) -> tuple[str, ...]:
        if not (hosts := checked_hosts(entries)):
            raise InputError("name at least one")
        return hosts

    @field_validator("address")
    @classmethod
    def _plain_address(cls, address: str | None) -> str | None:
        if address and not is_address(address):
            raise InputError(f"{address!r} is not a host name or an IP address. A port goes in --port")
        return address


class Ssh(Launcher[SshSettings]):
    """Hosts that you can log in to, with one process on each."""

    Settings = SshSettings

    @property
    def processes(self) -> int:
        return len(self.settings.hosts)

    def hosts_see(self, path: str) -> bool:
        """Each has a cache of its own. What else they mount shows only when a launch asks them."""
        return not Path(path).is_relative_to(user_cache())

    def check(self, job: Job) -> list[str]:
        on_cpus = job.environment.get("JAX_PLATFORMS") == "cpu" and "--cpu-devices" not in job.arguments
        return job.hidden_accelerators(tpus=False) if on_cpus else []

    def risk(self, command: Command, handle: Handle) -> str | None:
        if command == "logs" and self.settings.option:
            return f"give ssh the options {list(self.settings.option)}, and some options run commands"
        if command == "stop" and not is_remote(handle["run_dir"]):
            board = Path(_board(handle).path)
            if any(path.is_symlink() for path in (board.parent, board, *board.glob("*"))):
                return f"write through a link in {board.parent}"
        return None

    def render(self, job: Job) -> str:
        call = _python("record", self.settings.model_dump_json(exclude_unset=True), job.run_dir)
        return (
            f'{self._script(job)}\n# For `meshrun status`, `logs` and `stop`.\n{shlex.join(call)} "$launch"\n'
        )

    def submit(self, job: Job) -> Handle:
        launch = new_launch()
        script = os.fsencode(self._script(job))
        done = subprocess.run(
            ["bash", "-s", launch], input=script, stdout=subprocess.PIPE, env=os.environ | dict(job.secrets)
        )
        if done.returncode:
            raise InputError(done.stdout.decode().strip() or "The job has not started, for the reason above.")
        return _handle(job.run_dir, launch)

    def progress(self, handle: Handle, seconds: float) -> Progress:
        board = _board(handle)
        progress = board.progress()
        if (
            progress.state == "queued"
            and time.time() > handle["time"] + 2 * _JOIN_SECONDS
            and not board.beat(0)
        ):
            detail = f"No agent appeared on {self.settings.hosts[0]}. `meshrun logs` may say why."
            return Progress("ended", Exit.FAILED, detail)
        return progress

    def logs(self, handle: Handle, process: int) -> str:
        host, log = self.settings.hosts[process], log_file(handle["launch"], process)
        script = f"[[ ! -e {log} ]] || cat {log}".encode()
        # The host may be one that a stranger's record names.
        command = [*self._ssh(), "-o", "ForwardAgent=no", "-o", "ForwardX11=no", host, "bash", "-s"]
        done = run_tool(command, _LOG_SECONDS, "Install OpenSSH's client.", input=script)
        if done.returncode:
            raise RunError(f"Cannot read the log on {host}: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout.decode(errors="replace")

    def stop(self, handle: Handle) -> None:
        _board(handle).request_stop()

    def _ssh(self) -> list[str]:
        # ssh takes an option's first value, so the user's come first.
        return [
            "ssh",
            "-T",
            *(word for option in (*self.settings.option, *_OPTIONS) for word in ("-o", option)),
        ]

    def _script(self, job: Job) -> str:
        settings = self.settings
        return ssh_script(
            job,
            ssh=self._ssh(),
            hosts=settings.hosts,
            parallel=settings.parallel,
            archive=job.snapshot.cache_archive(),
            address=settings.address,
            port=settings.port,
            agent_arguments=agent_arguments(
                job, port=settings.port, hosts=settings.hosts, join_seconds=_JOIN_SECONDS
            ),
            abandon=_python("abandon", job.run_dir),
            await_gone=_python("await_gone", job.run_dir),
        )


def record(settings: str, run_dir: str, launch: str) -> None:
    """For the script, when it is run by hand."""
    launcher = Ssh(SshSettings.model_validate_json(settings))
    Launch("ssh", launcher, _handle(run_dir, launch), time.time()).save(RunFolder(run_dir).launch_path)
    retire_compiled_name(run_dir)


def abandon(run_dir: str, launch: str) -> None:
    """For the script, when it has started some agents and cannot start the rest."""
    Board(run_dir, launch).end(Outcome(Exit.FAILED, "The launch failed."))


def await_gone(run_dir: str, launch: str) -> None:
    """For the script, which then tries to bring them back."""
    board, began = Board(run_dir, launch, patience=_JOIN_SECONDS), time.monotonic()
    while (state := board.progress().state) != "ended":
        if gone := board.gone():
            return print(*gone)
        if state == "queued" and time.monotonic() - began > 2 * _JOIN_SECONDS:
            break
        time.sleep(5 * board.poll_seconds)
    sys.exit(1)


def _python(function: str, *arguments: str) -> list[str]:
    code = f"import sys; from {__package__} import {function}; {function}(*sys.argv[1:])"
    return [sys.executable, "-P", "-c", code, *arguments]


def _handle(run_dir: str, launch: str) -> Handle:
    return {"run_dir": run_dir, "launch": launch, "time": time.time()}


def _board(handle: Handle) -> Board:
    return Board(handle["run_dir"], handle["launch"])
