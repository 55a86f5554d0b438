"""A JobSet or an indexed Job, handled through kubectl, which knows how to log in to every cloud."""

import json
import posixpath
import re
import sys
import time
from collections.abc import Iterator
from pathlib import PurePosixPath

from ...common.errors import Exit, InputError, RunError
from ...common.paths import is_remote
from ...journal import RunFolder
from ...journal.lines import last_rows
from ...planner.chips import find_chip
from ..job import Job
from ..launcher import Accelerators, Handle, Launcher, Progress
from ..processes import run_tool
from .failures import BAD_INPUT_REASONS, PATTERNS
from .manifest import LABEL, SLICE_LABEL, Manifest, Object, to_yaml
from .names import check_handle, check_names
from .settings import KubernetesSettings, pods_of

_PATIENCE_SECONDS = 120
_SNAPSHOT_BYTES = 2**20
_OLD_JOBSET = (
    "With this JobSet, each eviction idles the job for up to 10 minutes. Upgrade it to 0.10.1 or later."
)
# Resources that a device plug-in offers, but not network cards such as vpc.amazonaws.com/efa.
_ACCELERATOR = re.compile(r"(nvidia|amd)\.com/(gpu|mig-)|google\.com/tpu|aws\.amazon\.com/neuron")


class Kubernetes(Launcher[KubernetesSettings]):
    """A job on Kubernetes, with GPUs, Trainium or GKE's TPUs."""

    Settings = KubernetesSettings
    sees_local_files = False
    # Kubernetes counts every failure of the whole run, and a lost spot node often makes one.
    default_restarts = 20

    @property
    def processes(self) -> int:
        pods = pods_of(self.settings)
        return pods.slices * pods.per_slice

    @property
    def devices(self) -> int | None:
        return self.processes * pods_of(self.settings).devices or None

    @property
    def accelerators(self) -> Accelerators:
        s, pods = self.settings, pods_of(self.settings)
        limits = pods.accelerators | s.resources
        wanted = any(_ACCELERATOR.match(name) and amount != "0" for name, amount in limits.items())
        gpu = s.gpus and find_chip(s.node_selector.get("nvidia.com/gpu.product", "").replace("-", " "))
        return Accelerators(wanted, gpu.name if gpu else pods.tpu, "--gpus 8 or --on v5e:16")

    def hosts_see(self, path: str) -> bool:
        return any(map(PurePosixPath(posixpath.normpath(path)).is_relative_to, self.settings.volumes))

    @property
    def group(self) -> None:
        return None

    def check(self, job: Job) -> list[str]:
        s = self.settings
        check_names(s, s.name or job.name)
        if (size := len(job.snapshot.archive)) > _SNAPSHOT_BYTES:
            raise InputError(
                f"The code to ship is {size / 2**20:.1f} MiB compressed, and a manifest holds 1 MiB. "
                "Launch from a folder with less in it, and put the rest in the image or on a volume."
            )
        warnings = []
        if not is_remote(job.run_dir) and not self.hosts_see(job.run_dir):
            warnings.append(
                f"run.dir ({job.run_dir}) is on no volume: pods will not share it, and checkpoints will "
                "vanish with them. Use gs://, s3://, or --volumes PATH=pvc:CLAIM."
            )
        if any("rdma" in name for name in s.resources) and not (s.privileged or "IPC_LOCK" in s.capabilities):
            warnings.append("NCCL may be unable to lock memory for InfiniBand. Add --capabilities IPC_LOCK.")
        if self.accelerators.wanted:
            warnings += job.hidden_accelerators(tpus=bool(s.on) or "google.com/tpu" in s.resources)
        return warnings

    def render(self, job: Job) -> str:
        return to_yaml(Manifest(job, self.settings).objects())

    def submit(self, job: Job) -> Handle:
        manifest = Manifest(job, self.settings)
        handle = {
            "name": manifest.name,
            "kind": manifest.pods.kind,
            "run_dir": job.run_dir,
            "time": time.time(),
        }
        try:
            handle |= self._destination()
            earlier, pods = _find(handle, _PATIENCE_SECONDS)
            if (earlier and not _outcome(earlier)) or any(map(_alive, pods)):
                raise InputError(f"Job {manifest.name} has not ended yet. Stop it, or set another --name.")
            _delete(handle, "pod")
        except RunError as error:
            hint = " Install JobSet, or use --kind job." if 'resource type "jobset"' in str(error) else ""
            raise InputError(f"{error}{hint}") from None
        refusal = _create(handle, manifest)
        if "unknown field" in refusal and PATTERNS in refusal:
            print(f"meshrun: warning: {_OLD_JOBSET}", file=sys.stderr)
            refusal = _create(handle, Manifest(job, self.settings, old_jobset=True))
        if refusal:
            raise InputError(f"Kubernetes refused the job. {refusal}")
        return handle

    def progress(self, handle: Handle, seconds: float) -> Progress:
        check_handle(handle)
        try:
            workload, pods = _find(handle, seconds)
        except (InputError, RunError) as error:
            return Progress("unknown", detail=str(error))
        alive = list(filter(_alive, pods))
        if workload and not _outcome(workload):
            if any(pod["status"]["phase"] == "Running" for pod in alive):
                return Progress("running", detail=next(_obstacles(alive), ""))
            idle = "waiting to be admitted" if workload["spec"].get("suspend") else "no pod has started"
            return Progress("queued", detail=next(_obstacles(alive), idle))
        if alive:
            return Progress("running", detail="the pods are stopping")
        if not workload:
            return Progress(
                "ended", Exit.FINISHED if _finished(handle) else Exit.START_AGAIN, "the job was deleted"
            )
        outcome = _outcome(workload)
        if outcome["type"] != "Failed":
            return Progress("ended", Exit.FINISHED)
        bad_input = outcome.get("reason") in BAD_INPUT_REASONS
        return Progress("ended", Exit.BAD_INPUT if bad_input else Exit.FAILED, outcome.get("message", ""))

    def logs(self, handle: Handle, process: int) -> str:
        check_handle(handle)
        which, index = divmod(process, pods_of(self.settings).per_slice)
        selector = f"{LABEL}={handle['name']},batch.kubernetes.io/job-completion-index={index}"
        selector += f",{SLICE_LABEL}={which}" if handle["kind"] == "jobset" else ""
        pods = json.loads(_kubectl(handle, "get", "pod", f"--selector={selector}", "--output=json"))["items"]
        started = [pod for pod in pods if pod["status"]["phase"] != "Pending"]
        if not started:
            return ""
        latest = max(started, key=lambda pod: pod["metadata"]["creationTimestamp"])
        return _kubectl(handle, "logs", latest["metadata"]["name"], "--container=meshrun")

    def stop(self, handle: Handle) -> None:
        check_handle(handle)
        # The pods get SIGTERM and their grace period. Suspending would do that too, but Kueue would undo it.
        _delete(handle)

    def _destination(self) -> Handle:
        """Stored, so that `stop` finds the job after the user has switched to another cluster."""
        config = json.loads(_kubectl({}, "config", "view", "--output=json"))
        context = self.settings.context or config.get("current-context")  # Inside a pod there is none.
        defaults = {
            each["name"]: each["context"].get("namespace", "default") for each in config.get("contexts") or []
        }
        return {"context": context, "namespace": self.settings.namespace or defaults.get(context)}


def _create(handle: Handle, manifest: Manifest) -> str:
    """All of it or nothing. Returns the refusal, if there is one."""
    objects = [*([manifest.secret()] if manifest.job.secrets else []), *manifest.objects()]
    try:
        # Unless strict, the server would drop a field that it doesn't know, and change what a rule matches.
        _kubectl(handle, "create", "--validate=strict", "--filename=-", stdin=to_yaml(objects))
    except RunError as error:
        _delete(handle)
        return str(error)
    return ""


def _find(handle: Handle, seconds: float) -> tuple[Object | None, list[Object]]:
    """The Job or JobSet, and its pods."""
    query = f"{handle['kind']},pod", f"--selector={LABEL}={handle['name']}", "--output=json"
    items = json.loads(_kubectl(handle, "get", *query, seconds=seconds))["items"]
    workload = next((item for item in items if item["kind"] != "Pod"), None)
    return workload, [item for item in items if item["kind"] == "Pod"]


def _delete(handle: Handle, *more_kinds: str) -> None:
    kinds = ",".join([handle["kind"], "service", "configmap", "secret", *more_kinds])
    _kubectl(handle, "delete", kinds, f"--selector={LABEL}={handle['name']}", "--ignore-not-found")


def _outcome(workload: Object) -> Object:
    """The condition that ended it; empty until then."""
    conditions = workload.get("status", {}).get("conditions") or []
    final = (
        c for c in conditions if c["type"] in ("Complete", "Completed", "Failed") and c["status"] == "True"
    )
    return next(final, {})


def _alive(pod: Object) -> bool:
    return pod["status"]["phase"] in ("Pending", "Running")


def _obstacles(pods: list[Object]) -> Iterator[str]:
    """Why pods have not started: no node has room, or the image cannot be pulled."""
    for pod in pods:
        waits = [each["state"].get("waiting") for each in pod["status"].get("containerStatuses", [])]
        unplaced = [c for c in pod["status"].get("conditions", []) if c.get("reason") == "Unschedulable"]
        for cause in filter(None, waits + unplaced):
            yield f"{pod['metadata']['name']}: {cause.get('message') or cause.get('reason')}"


def _finished(handle: Handle) -> bool:
    """For a job of which Kubernetes no longer knows."""
    events = last_rows(RunFolder(handle["run_dir"]).events_path)
    return bool(events) and events[-1]["event"] == "end" and events[-1]["time"] > handle["time"]


def _kubectl(handle: Handle, *arguments: str, stdin: str = "", seconds: float = _PATIENCE_SECONDS) -> str:
    where = [f"--{key}={handle[key]}" for key in ("context", "namespace") if handle.get(key)]
    if_missing = "Install it, and log in to the cluster."
    done = run_tool(["kubectl", *arguments, *where], seconds, if_missing, input=stdin, errors="replace")
    if done.returncode:
        # Lines such as `E0102 ...` are the client's own log, and repeat the error.
        lines = [line for line in done.stderr.splitlines() if not re.match(r"[EWI]\d{4} ", line)]
        raise RunError("kubectl: " + "\n".join(lines))
    return done.stdout
