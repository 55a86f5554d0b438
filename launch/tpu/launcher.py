"""Cloud TPU slices, through gcloud's queued resources."""

import hashlib
import os
import pickle
import re
import shlex
import socket
import subprocess
import sys
import time

import psutil

from ...common.errors import Exit, InputError
from ...common.paths import as_path, is_remote, user_cache
from ...common.storage import make_folder
from ..agent.board import BY_USER, Board, Outcome, new_launch
from ..job import Job
from ..launcher import Accelerators, Handle, Launcher, Progress
from .gcloud import PROJECT, Pod, described, gcloud
from .resource import state_of
from .script import launch_script
from .settings import TpuSettings
from .state import State, Ticket, load_state, ticket_of
from .supervisor import keep_log, kept_log, read_log, release


class Tpu(Launcher[TpuSettings]):
    """A Cloud TPU slice or several: created, recreated after a preemption, and deleted at the end."""

    Settings = TpuSettings
    extras = ("tpu",)
    sees_local_files = False

    @property
    def processes(self) -> int:
        return len(Pod(self.settings, "").hosts)

    @property
    def devices(self) -> int:
        cluster = Pod(self.settings, "").cluster
        return cluster.chips * cluster.chip.devices

    @property
    def accelerators(self) -> Accelerators:
        """An existing resource has the same, as `submit` refuses any other."""
        return Accelerators(True, Pod(self.settings, "").cluster.chip.name, f"--on {self.settings.on}")

    def hosts_see(self, path: str) -> bool:
        """Only by a mount. Those of an existing resource are unknown: a dry run must not ask Google."""
        mounts = any(re.search("^--data-disk|startup-script", flag) for flag in self.settings.create_flag)
        return mounts and not any(map(as_path(path).is_relative_to, (as_path("~"), user_cache())))

    @property
    def group(self) -> int:
        return Pod(self.settings, "").workers

    def check(self, job: Job) -> list[str]:
        warnings, cluster, on = [], Pod(self.settings, "").cluster, self.settings.on
        if cluster.chip.name == "7x":
            warnings.append(
                "Google supports TPU7x only through GKE and Compute Engine, and will probably refuse this "
                f"request. Use `meshrun launch k8s --on {on}`."
            )
        if self.settings.slices and cluster.slices > 1 and ":" not in on:
            warnings.append(
                f"--on {on} counts all slices together, which makes {cluster.slices} x {cluster.accelerator_type}. "
                f"For {cluster.slices} x {on}, write --on {cluster.chip.name}:{cluster.slices * cluster.chips}."
            )
        if not is_remote(job.run_dir):
            warnings.append(
                f"run.dir is {job.run_dir}, but TPU hosts share no disk and lose theirs with the slice. "
                "Use gs://, unless they and this machine all mount that folder."
            )
        return warnings + job.hidden_accelerators(tpus=True)

    def render(self, job: Job) -> str:
        return launch_script(Pod(self.settings, job.name), job, str(job.snapshot.cache_archive()))

    def submit(self, job: Job) -> Handle:
        # Fixed now: gcloud's default may change before the slice is to be deleted.
        if not (project := self.settings.project or gcloud(PROJECT).strip()):
            raise InputError("gcloud has no default project. Give --project.")
        ticket = Ticket(job.run_dir, job.name, project)
        pod = self._pod(ticket)
        if resource := described(pod.describe()):
            pod.check_usable(resource)
        what = (job.snapshot.digest, [*job.arguments], project, self.settings.zone, self.settings.name)
        digest = hashlib.sha256(repr(what).encode()).hexdigest()[:12]

        earlier = load_state(job.run_dir)
        if not earlier and pod.owns(resource):
            raise InputError(
                f"{self.settings.name} was started by a script. To end it: {shlex.join(pod.delete())}"
            )
        if earlier and earlier.job != digest and not _ended(job.run_dir, earlier):
            raise InputError(
                f"{job.run_dir} has a job with other code, overrides or slice. Repeat its command to adopt it, "
                "or `meshrun stop` it first."
            )

        name, agents = new_launch(), earlier.agents if earlier and resource else ""
        state = State(name, socket.gethostname(), 0, digest, not resource or pod.owns(resource), agents)
        _detach(pod, job, state)
        return ticket._asdict()

    def progress(self, handle: Handle, seconds: float) -> Progress:
        run_dir = ticket_of(handle).run_dir
        if not (state := load_state(run_dir)):
            return Progress("unknown", detail="tpu.json is missing from the run folder")
        if outcome := Board(run_dir, state.supervisor).outcome():
            return Progress("ended", *outcome)
        agents = Board(run_dir, state.agents).progress() if state.agents else Progress("queued")
        if _alive(run_dir, state):  # Then the job lasts until its slice is deleted.
            return Progress(
                "queued" if agents.state == "queued" else "running", None, state.detail or agents.detail
            )
        gone = f"The supervisor on {state.host} is gone. Launching again adopts the job"
        if state.ours:
            gone += f"; `meshrun stop {shlex.quote(run_dir)}` deletes {self.settings.name} if it still exists"
        return Progress(
            "ended" if agents.state == "ended" else "unknown",
            agents.status,
            f"{agents.detail} {gone}.".lstrip(),
        )

    def logs(self, handle: Handle, process: int) -> str:
        ticket = ticket_of(handle)
        if not (state := load_state(ticket.run_dir)) or not state.agents:
            return ""
        if process == 0 and kept_log(state.agents).exists():
            return kept_log(state.agents).read_text()
        return read_log(self._pod(ticket), state.agents, process)

    def stop(self, handle: Handle) -> None:
        """Waits until the slice is deleted, as the supervisor may be dead without anyone knowing yet."""
        ticket = ticket_of(handle)
        run_dir, pod, outcome = ticket.run_dir, self._pod(ticket), None
        if state := load_state(run_dir):
            Board(run_dir, state.supervisor).request_stop()
            if state.agents:
                agents = Board(run_dir, state.agents)
                agents.request_stop()
                while agents.progress().state == "running" and _active(pod):
                    time.sleep(min(self.settings.poll_seconds, 5))
                outcome = agents.outcome()
                keep_log(pod, state.agents)
        while not release(pod):
            time.sleep(self.settings.poll_seconds)
        if state:
            Board(run_dir, state.supervisor).end(outcome or Outcome(Exit.START_AGAIN, BY_USER))

    def _pod(self, ticket: Ticket) -> Pod:
        return Pod(self.settings.model_copy(update={"project": ticket.project}), ticket.owner)


def _detach(pod: Pod, job: Job, state: State) -> None:
    log = user_cache() / "logs" / f"supervisor-{state.supervisor}.log"
    make_folder(log.parent)
    make_folder(as_path(job.run_dir))
    with open(log, "wb") as file:
        supervisor = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-c",
                f"from {__package__}.supervisor import main; main()",
                state.supervisor,
            ],
            env={name: value for name, value in os.environ.items() if name not in job.secrets},
            stdin=subprocess.PIPE,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    assert supervisor.stdin
    with supervisor.stdin as pipe:
        (state := state._replace(pid=supervisor.pid)).save(job.run_dir)
        pickle.dump((pod, job, state), pipe)


def _alive(run_dir: str, state: State) -> bool:
    if state.host != socket.gethostname():
        return bool(beat := Board(run_dir, state.supervisor).beat(0)) and time.time() < beat.expires
    try:
        return state.supervisor in psutil.Process(state.pid).cmdline()  # Numbers get reused.
    except psutil.Error:
        return False


def _ended(run_dir: str, state: State) -> bool:
    boards = (Board(run_dir, name) for name in (state.supervisor, state.agents) if name)
    return any(board.outcome() for board in boards)


def _active(pod: Pod) -> bool:
    return state_of(described(pod.describe())) == "ACTIVE"
