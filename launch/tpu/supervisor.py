"""The detached process that creates a run's slice, replaces it when it is lost, and deletes it at the end."""

import contextlib
import json
import pickle
import socket
import sys
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ...common.errors import Exit, RunError
from ...common.paths import Path, as_path, user_cache
from ...common.storage import fresh, write_atomically
from ...journal import RunFolder
from ...journal.faults import without_secrets
from ..agent.board import BY_USER, HOST_LOST, Beat, Board, Outcome, new_launch
from ..agent.lead import JOIN_SECONDS
from ..agent.script import log_file, secrets_input
from ..job import Job
from ..restarts import Tally, saved_step
from .gcloud import ADDRESS, Pod, Resource, described, gcloud
from .script import agent_script, install_script

_BEAT_SECONDS = 30
_STORAGE_PATIENCE_SECONDS = 24 * 3600  # A laptop may be off the network for a night.
_CONNECTIONS = 16  # Each gcloud takes a few hundred megabytes.
_GONE = ("SUSPENDING", "SUSPENDED", "DELETING")


class State(NamedTuple):
    """`RUN/tpu.json`, which the run's latest supervisor writes."""

    supervisor: str
    """Names a `Board` of the supervisor's own, for its heartbeat, a request to stop, and the outcome."""
    host: str
    pid: int
    job: str
    """A digest of the code, arguments and slice."""
    ours: bool
    """Whether the slice is this run's to create and delete."""
    agents: str = ""
    """Names the `Board` of the latest agents."""
    detail: str = ""

    def save(self, run_dir: str) -> None:
        write_atomically(as_path(run_dir) / "tpu.json", [json.dumps(self._asdict()).encode()])


def load_state(run_dir: str) -> State | None:
    path = fresh(as_path(run_dir) / "tpu.json")
    return State(**json.loads(path.read_bytes())) if path.exists() else None


def kept_log(agents: str) -> Path:
    return user_cache() / "logs" / f"tpu-{agents}.log"


def read_log(pod: Pod, agents: str, process: int) -> str:
    return gcloud(pod.ssh(*pod.hosts[process], f"cat {log_file(agents, process)}"))


def keep_log(pod: Pod, agents: str) -> None:
    """Process 0's, which would go with the slice."""
    with contextlib.suppress(RunError, OSError):
        if agents:
            text = read_log(pod, agents, 0)
            kept_log(agents).parent.mkdir(parents=True, exist_ok=True)
            kept_log(agents).write_text(text)


def release(pod: Pod) -> bool:
    """Deletes the resource if it is this run's, and says whether it is no more. Others may be at it too."""
    if not pod.owns(described(pod.describe())):
        return True
    try:
        gcloud(pod.delete())
    except RunError:
        resource = described(pod.describe())
        # Google refuses while a resource is on its way from one state to another.
        if resource and resource["state"]["state"] not in ("CREATING", "PROVISIONING", *_GONE):
            raise
    return not described(pod.describe())


class Supervisor:
    def __init__(self, pod: Pod, job: Job, state: State) -> None:
        self.pod, self.job, self.state = pod, job, state
        self.board = self._board(state.supervisor)

    def run(self) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            outcome = self._slices()
        except Exception as error:  # Whatever has gone wrong, the slice must not go on billing.
            outcome = Outcome(Exit.FAILED, str(error) or repr(error))
        self._give_up_slice(outcome)
        self._end(self.board, outcome)

    def _slices(self) -> Outcome:
        if self.state.agents and self._board(self.state.agents).progress().state == "ended":
            # An earlier launch's, whose host 0 may be about to delete the slice under us.
            self._give_up_slice(Outcome(Exit.FAILED))
            self._note("", agents="")
        folder, replacing = RunFolder(self.job.run_dir), False
        tally = Tally(step=saved_step(folder))
        while True:
            outcome, lost = self._one_slice(replacing)
            if not lost or not self.state.ours:
                return outcome
            if tally.delay_after(0, outcome.status, self.job.restart, folder) is None:
                return outcome
            self._give_up_slice(outcome)
            self._note(f"{outcome.detail} Asking for another slice.", agents="")
            replacing = True

    def _one_slice(self, replacing: bool) -> tuple[Outcome, bool]:
        """How the job ended on one slice, and whether that was for the loss of the slice."""
        name, exists, deadline = self.pod.settings.name, bool(self.state.agents), time.time() + JOIN_SECONDS
        while True:
            agents = self._board(self.state.agents) if self.state.agents else None
            if stop := self.board.stop_reason():
                if not agents:
                    return Outcome(Exit.START_AGAIN, stop), False
                agents.request_stop()
            # In this order: agents that a deletion ended must not be taken for victims of a fault.
            progress, resource = agents and agents.progress(), self._resource()
            standing = resource.get("state", {})
            state = standing.get("state", "deleted")
            ended = progress and progress.status is not None and Outcome(progress.status, progress.detail)

            if ended and (stop or ended.status in (Exit.FINISHED, Exit.BAD_INPUT) or ended.detail == BY_USER):
                return ended, False
            if stop and state != "ACTIVE":
                return Outcome(Exit.START_AGAIN, stop), False
            if state in _GONE and standing.get("stateInitiator") == "SERVICE":
                return Outcome(Exit.START_AGAIN, f"{name} was preempted."), True
            if state == "FAILED":
                reason = standing.get("failedData", {}).get("error", {}).get("message", "")
                return Outcome(Exit.FAILED, f"Google could not provide {name}. {reason}"), True
            if state in _GONE or (not resource and (exists or not self.state.ours)):
                return (agents and agents.outcome()) or Outcome(
                    Exit.FAILED, f"Someone deleted {name}."
                ), False
            if ended:
                return ended, ended.detail.startswith(HOST_LOST)
            if agents and time.time() > deadline and not agents.beat(0):
                return Outcome(Exit.FAILED, "The first host's agent never started."), False

            if not resource:
                exists = self._create(replacing)
            elif state != "ACTIVE":
                self._note(f"{name} is {state}")
            elif agents:
                self._note("")
                self._revive(agents.gone())
            elif self._start():
                deadline = time.time() + JOIN_SECONDS
            exists |= bool(resource)
            time.sleep(self.pod.settings.poll_seconds)

    def _create(self, replacing: bool) -> bool:
        self._note(f"creating {self.pod.settings.name}")
        try:
            gcloud(self.pod.create())
        except RunError as error:
            if not replacing:
                raise
            self._note(str(error))  # Google has taken this request before, so the refusal will pass.
            return False
        return True

    def _start(self) -> bool:
        """False if the slice was lost meanwhile."""
        pod, everyone, agents = self.pod, range(self.job.processes), new_launch()
        self._note("installing")
        for tries_left in (2, 1, 0):
            try:
                for node in pod.nodes:  # Or every connection would race to make an SSH key and hand it over.
                    gcloud(pod.ssh(node, 0, "true"))
                self._install(everyone)
                self._note("starting", agents=agents)
                self._start_agents(everyone)
                return True
            except RunError:
                if self._resource().get("state", {}).get("state") != "ACTIVE":
                    break
                if self.state.agents or not tries_left:  # Installing can be repeated, and starting cannot.
                    raise
        return False

    def _revive(self, processes: Collection[int]) -> None:
        for process in processes:
            with contextlib.suppress(RunError):  # It is not back yet.
                self._install([process])
                self._start_agents([process])

    def _install(self, processes: Collection[int]) -> None:
        scripts = dict.fromkeys(processes, install_script(self.job))
        self._on_hosts(scripts, self.job.snapshot.archive + secrets_input(self.job))

    def _start_agents(self, processes: Collection[int]) -> None:
        """Only a slice's first host ever coordinates, so its address serves for the slice."""
        pod, script = self.pod, f"MESHRUN_LAUNCH={self.state.agents}; {agent_script(self.pod, self.job)}"
        nodes = {process: pod.nodes[process // pod.workers] for process in processes}
        addresses = {node: gcloud(pod.describe_node(node, ADDRESS)).strip() for node in {*nodes.values()}}
        scripts = {process: f"MESHRUN_ADDRESS={addresses[node]}; {script}" for process, node in nodes.items()}
        self._on_hosts(scripts, secrets_input(self.job))

    def _on_hosts(self, scripts: dict[int, str], given: bytes) -> None:
        hosts = self.pod.hosts

        def run(process: int) -> None:
            try:
                gcloud(self.pod.ssh(*hosts[process], f"MESHRUN_PROCESS={process}; {scripts[process]}"), given)
            except RunError as error:
                raise RunError(f"On worker {hosts[process][1]}, {error}") from None

        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            list(pool.map(run, scripts))

    def _give_up_slice(self, outcome: Outcome) -> None:
        if self.state.agents:  # On a slice that stays, agents must not.
            self._end(self._board(self.state.agents), outcome)
        keep_log(self.pod, self.state.agents)
        detail = f"deleting {self.pod.settings.name}"
        while self.state.ours:
            self._note(detail)
            try:
                if release(self.pod):
                    return
            except RunError as error:
                detail = f"the slice may still bill: {error}"
            time.sleep(self.pod.settings.poll_seconds)

    def _resource(self) -> Resource:
        """Waits for an answer: a lapsed login or a lost network is no reason to end a run."""
        while True:
            try:
                return described(self.pod.describe())
            except RunError as error:
                self._note(str(error))
            time.sleep(self.pod.settings.poll_seconds)

    def _note(self, detail: str, **changes: str) -> None:
        """Comes before every act, and ends this process if a later launch has taken over while it slept."""
        state = self.state._replace(detail=without_secrets(detail, self.job.secrets), **changes)
        while True:
            # The errors of gcsfs and google-auth share no narrower base.
            with contextlib.suppress(Exception):
                if (latest := load_state(self.job.run_dir)) and latest.supervisor != state.supervisor:
                    sys.exit()
                if state != self.state:
                    print(time.strftime("%F %T"), state.detail or "running", flush=True)
                    self.state = state
                if latest and state != latest:
                    state.save(self.job.run_dir)
                return
            time.sleep(self.pod.settings.poll_seconds)

    def _end(self, board: Board, outcome: Outcome) -> None:
        board.end(outcome._replace(detail=without_secrets(outcome.detail, self.job.secrets)))

    def _beat(self) -> None:
        while True:
            self.board.post_beat(0, Beat(socket.gethostname(), time.time() + 4 * _BEAT_SECONDS))
            time.sleep(_BEAT_SECONDS)

    def _board(self, name: str) -> Board:
        return Board(self.job.run_dir, name, _STORAGE_PATIENCE_SECONDS)


def main() -> None:
    """The job comes by standard input, so its secrets are never anywhere but in memory."""
    Supervisor(*pickle.load(sys.stdin.buffer)).run()
