"""The detached process that creates a run's slice, replaces it when it is lost, and deletes it at the end."""

import contextlib
import pickle
import shlex
import socket
import sys
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, NamedTuple

from ...common.errors import Exit, InputError, RunError
from ...common.paths import Path, user_cache
from ...journal import RunFolder
from ...journal.faults import without_secrets
from ..agent.board import BY_USER, HOST_LOST, Beat, Board, Outcome, new_launch
from ..agent.lead import JOIN_SECONDS
from ..agent.script import log_file, secrets_input
from ..job import Job
from ..restarts import Tally, saved_step
from .gcloud import ADDRESS, Pod, described, gcloud
from .resource import Resource, failure_of, is_under_repair, state_of
from .script import agent_script, install_script
from .state import State, load_state

_BEAT_SECONDS = 30
_STORAGE_PATIENCE_SECONDS = 24 * 3600  # A laptop may be off the network for a night.
_REPAIR_SECONDS = 3600
_LOG_SECONDS = 120  # The slice bills while its log is fetched.
_CONNECTIONS = 16  # Each gcloud takes a few hundred megabytes.
_GONE = ("SUSPENDING", "SUSPENDED", "DELETING")


class _Ending(NamedTuple):
    """How the job ended with one set of agents, or before it had any."""

    outcome: Outcome
    lost: Literal["host", "slice", "request"] | None = None


def kept_log(agents: str) -> Path:
    return user_cache() / "logs" / f"tpu-{agents}.log"


def read_log(pod: Pod, agents: str, process: int) -> str:
    if state_of(resource := described(pod.describe())) != "ACTIVE":
        raise RunError(f"The log was on {pod.settings.name}, which is {state_of(resource)}.")
    host = pod.as_found(resource).hosts[process]
    return gcloud(pod.ssh(*host, f"cat {log_file(agents, process)}"), seconds=_LOG_SECONDS)


def keep_log(pod: Pod, agents: str) -> None:
    """Process 0's, which would go with the slice."""
    with contextlib.suppress(InputError, RunError, OSError):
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
        if resource and state_of(resource) not in ("CREATING", "PROVISIONING", *_GONE):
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
        folder, replacing, recovering, failed_requests = RunFolder(self.job.run_dir), False, False, 0
        tally = Tally(step=saved_step(folder))
        while True:
            outcome, lost = self._one_launch(replacing, recovering)
            if not (lost == "host" or (lost and self.state.ours)):
                return outcome
            if (delay := tally.delay_after(0, outcome.status, self.job.restart, folder)) is None:
                return outcome
            # Capacity is hard to get back, so only a slice that keeps losing hosts is given up.
            if recovering := lost == "host" and (tally.failures < 2 or not self.state.ours):
                self._board(self.state.agents).keep_hosts()
                self._end_agents(outcome)
                self._note(f"{outcome.detail} Starting the agents again.", agents="")
            else:
                self._give_up_slice(outcome)
                self._note(f"{outcome.detail} Asking for another slice.", agents="")
                replacing = True
            failed_requests = failed_requests + 1 if lost == "request" else 0
            self._pause(max(delay, self.pod.settings.poll_seconds * (2 ** min(failed_requests, 4) - 1)))

    def _one_launch(self, replacing: bool, recovering: bool) -> _Ending:
        exists, began = recovering or bool(self.state.agents), time.time()
        while True:
            agents = self._board(self.state.agents) if self.state.agents else None
            if stop := self.board.stop_reason():
                if not agents:
                    return _Ending(Outcome(Exit.START_AGAIN, stop))
                agents.request_stop()
            # In this order: agents that a deletion ended must not be taken for victims of a fault.
            progress, resource = agents and agents.progress(), self._resource()
            ended = (
                Outcome(progress.status, progress.detail)
                if progress and progress.status is not None
                else None
            )
            if ending := self._ending(ended, stop, resource, exists):
                return ending
            if agents and time.time() > began + JOIN_SECONDS and not agents.beat(0):
                return _Ending(Outcome(Exit.FAILED, "The first host's agent never started."))

            if not resource:
                exists = self._create(replacing)
            elif state_of(resource) != "ACTIVE":
                self._note(f"{self.pod.settings.name} is {state_of(resource)}")
            else:
                self.pod = self.pod.as_found(resource)
                if agents:
                    self._note("")
                    self._revive(agents.gone())
                elif recovering and time.time() < began + _REPAIR_SECONDS and self._under_repair():
                    self._note(f"waiting for Google to repair {self.pod.settings.name}")
                else:
                    try:
                        began = time.time() if self._start() else began
                    except RunError as error:
                        if not recovering:
                            raise
                        return _Ending(
                            Outcome(Exit.START_AGAIN, f"A host did not come back. {error}"), "slice"
                        )
            exists |= bool(resource)
            time.sleep(self.pod.settings.poll_seconds)

    def _ending(
        self, ended: Outcome | None, stop: str | None, resource: Resource, exists: bool
    ) -> _Ending | None:
        """What the agents' outcome and the resource's state mean together. None while the job goes on."""
        name, state, ours = self.pod.settings.name, state_of(resource), self.state.ours
        if ended and (stop or ended.status in (Exit.FINISHED, Exit.BAD_INPUT) or ended.detail == BY_USER):
            return _Ending(ended)
        if stop and state != "ACTIVE":
            return _Ending(Outcome(Exit.START_AGAIN, stop))
        if state in _GONE and resource["state"].get("stateInitiator") == "SERVICE":
            return _Ending(Outcome(Exit.START_AGAIN, f"{name} was preempted."), "slice")
        if state == "FAILED":
            reason, sold_out = failure_of(resource)
            status = Exit.START_AGAIN if sold_out and ours else Exit.FAILED
            return _Ending(Outcome(status, f"Google could not provide {name}. {reason}"), "request")
        if state in _GONE or (not resource and (exists or not ours)):
            outcome = self._board(self.state.agents).outcome() if self.state.agents else None
            return _Ending(outcome or Outcome(Exit.FAILED, f"Someone deleted {name}."))
        return ended and _Ending(ended, "host" if ended.detail.startswith(HOST_LOST) else None)

    def _under_repair(self) -> bool:
        with contextlib.suppress(RunError):
            return any(is_under_repair(described(self.pod.describe_node(node))) for node in self.pod.nodes)
        return True  # Nothing is known, which is no reason to give the slice up.

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not self.board.stop_reason():
            time.sleep(min(left, self.pod.settings.poll_seconds))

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
                if state_of(self._resource()) != "ACTIVE":
                    break
                if not tries_left:  # Starting can be repeated too: a host's second agent ends at once.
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
        scripts = {
            process: f"MESHRUN_ADDRESS={shlex.quote(addresses[node])}; {script}"
            for process, node in nodes.items()
        }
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

    def _end_agents(self, outcome: Outcome) -> None:
        if self.state.agents:  # On a slice that stays, agents must not.
            self._end(self._board(self.state.agents), outcome)
        keep_log(self.pod, self.state.agents)

    def _give_up_slice(self, outcome: Outcome) -> None:
        self._end_agents(outcome)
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
