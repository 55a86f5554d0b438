"""The objects of a Kubernetes job."""

import base64
import functools
import itertools
import re
from typing import Any

import yaml

from ...common.errors import Exit, InputError
from ..job import Job
from .settings import KubernetesSettings, pods_of

type Object = dict[str, Any]

LABEL = "meshrun/job"
SLICE_LABEL = "jobset.sigs.k8s.io/job-index"
_PORT = 8476
_NEURON_PORT = 8477
# `kubectl apply` copies an object, in base64, into an annotation of at most 256 KiB.
_PART_BYTES = 190_000


class Manifest:
    def __init__(self, job: Job, settings: KubernetesSettings) -> None:
        self.job, self.settings, self.pods = job, settings, pods_of(settings)
        self.name = settings.name or job.name

    def objects(self) -> list[Object]:
        """The snapshot comes last, where it is out of a reader's way."""
        if self.pods.kind == "jobset":
            return [self._jobset(), *self._snapshot]
        # One failure takes every pod down, and each counts.
        spec = self._job_spec(backoff_limit=self.job.restart.max_restarts * self.job.processes)
        # The pods must find the coordinator by name before any of them is ready.
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {LABEL: self.name}}
        return [
            self._workload("batch/v1", "Job", spec),
            self._object("v1", "Service", spec=service),
            *self._snapshot,
        ]

    @functools.cached_property
    def _snapshot(self) -> list[Object]:
        parts = []
        for n, part in enumerate(itertools.batched(self.job.snapshot.archive, _PART_BYTES)):
            data = {f"snapshot.{n:02}": base64.b64encode(bytes(part)).decode()}
            parts.append(self._object("v1", "ConfigMap", f".{n}", binaryData=data))
        return parts

    def secret(self) -> Object:
        data = {name: base64.b64encode(value.encode()).decode() for name, value in self.job.secrets.items()}
        return self._object("v1", "Secret", data=data)

    def _object(self, version: str, kind: str, suffix: str = "", **body: Any) -> Object:
        metadata = _present(
            name=self.name + suffix, namespace=self.settings.namespace, labels={LABEL: self.name}
        )
        return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}

    def _workload(self, version: str, kind: str, spec: Object) -> Object:
        workload = self._object(version, kind, spec=spec)
        if self.settings.queue:
            workload["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = self.settings.queue
            spec["suspend"] = True  # Until Kueue admits it.
        return workload

    def _jobset(self) -> Object:
        bad_input = {"name": "badInput", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}
        template = {"spec": self._job_spec(backoff_limit=0)}
        spec = {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {"maxRestarts": self.job.restart.max_restarts, "rules": [bad_input]},
            "replicatedJobs": [{"name": "slice", "replicas": self.pods.slices, "template": template}],
        }
        jobset = self._workload("jobset.x-k8s.io/v1alpha2", "JobSet", spec)
        if self.settings.on and self.pods.per_slice > 1:
            # A node pool is one slice, and each of the JobSet's Jobs needs a whole one.
            topology = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
            jobset["metadata"]["annotations"] = topology
        return jobset

    def _job_spec(self, backoff_limit: int) -> Object:
        rules = [
            {"action": "FailJob", "onExitCodes": {"operator": "In", "values": [int(Exit.BAD_INPUT)]}},
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [int(Exit.START_AGAIN)]}},
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
        ]
        metadata = _present(labels={LABEL: self.name}, annotations=self.settings.annotations)
        return {
            "completionMode": "Indexed",
            "completions": self.pods.per_slice,
            "parallelism": self.pods.per_slice,
            "backoffLimit": backoff_limit,
            "podFailurePolicy": {"rules": rules},
            "template": {"metadata": metadata, "spec": self._pod()},
        }

    def _pod(self) -> Object:
        s = self.settings
        parts = [{"configMap": {"name": part["metadata"]["name"]}} for part in self._snapshot]
        volumes = [
            ("snapshot", "/meshrun", {"projected": {"sources": parts}}),
            # NCCL needs far more than a container's 64 MiB.
            ("shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}}),
            *((f"volume-{n}", path, volume_source(text)) for n, (path, text) in enumerate(s.volumes.items())),
        ]
        container = _present(
            name="meshrun",
            image=s.image,
            command=["bash", "-ec", self._script(), "meshrun"],
            args=[_literal(word) for word in self.job.arguments],
            env=self._environment(),
            resources=_present(limits=self.pods.accelerators | s.resources),
            volumeMounts=[{"name": name, "mountPath": path} for name, path, _ in volumes],
        )
        return _present(
            restartPolicy="Never",
            subdomain=self.name,
            # As process 1, a worker would miss a SIGTERM that came before it had set a handler.
            shareProcessNamespace=True,
            terminationGracePeriodSeconds=s.grace_seconds,
            serviceAccountName=s.service_account,
            nodeSelector=self.pods.node_selector | s.node_selector,
            tolerations=[
                {"key": key, "operator": "Exists"} for key in [*self.pods.accelerators, *s.tolerations]
            ],
            containers=[container],
            volumes=[{"name": name, **source} for name, _, source in volumes],
        )

    @property
    def _on_trainium(self) -> bool:
        return self.settings.accelerator == "trainium" and self.settings.gpus > 0

    def _script(self) -> str:
        first = f"MESHRUN_SLICE * {self.pods.per_slice} + " if self.pods.slices > 1 else ""
        lines = [
            f"export MESHRUN_PROCESS=$(({first}JOB_COMPLETION_INDEX))",
            *(["export NEURON_PJRT_PROCESS_INDEX=$MESHRUN_PROCESS"] if self._on_trainium else []),
            "snapshot=$(mktemp -d)",
            'cat /meshrun/snapshot.* | tar -xzm -C "$snapshot"',
            'exec bash "$snapshot/start.sh" "$@"',
        ]
        return _Block("\n".join([*lines, ""]))

    def _environment(self) -> list[Object]:
        leader = f"{self.name}{('-slice-0' if self.pods.kind == 'jobset' else '')}-0.{self.name}"
        values = {
            **self.job.environment,
            "MESHRUN_COORDINATOR": f"{leader}:{_PORT}",
            "MESHRUN_PROCESSES": str(self.job.processes),
        }
        # An image is built to suit, and a pod that installed its own packages would do so at every restart.
        if b"meshrun_site_python=''\n" in self.job.snapshot.files.get("setup.sh", b""):
            values.setdefault("MESHRUN_PYTHON", "python3")
        if self._on_trainium:
            values["NEURON_RT_ROOT_COMM_ID"] = f"{leader}:{_NEURON_PORT}"
            values["NEURON_PJRT_PROCESSES_NUM_DEVICES"] = ",".join(
                [str(self.pods.devices)] * self.job.processes
            )
        # Optional, so that a manifest that is submitted by hand starts without the Secret.
        sources: Object = {
            key: {"secretKeyRef": {"name": self.name, "key": key, "optional": True}}
            for key in self.job.secrets
        }
        if self.pods.slices > 1:
            sources["MESHRUN_SLICE"] = {"fieldRef": {"fieldPath": f"metadata.labels['{SLICE_LABEL}']"}}
        return [
            *({"name": name, "value": _literal(value)} for name, value in values.items()),
            *({"name": name, "valueFrom": source} for name, source in sources.items()),
        ]


def volume_source(text: str) -> Object:
    match text.split(":", 1):
        case ["pvc", claim] if claim:
            return {"persistentVolumeClaim": {"claimName": claim}}
        case ["host", path] if path.startswith("/"):
            return {"hostPath": {"path": path}}
        case ["nfs", export] if found := re.fullmatch(r"([^/]+):(/.*)", export, re.DOTALL):
            return {"nfs": {"server": found[1], "path": found[2]}}
    raise InputError(
        f"--volumes: write PATH=pvc:CLAIM, PATH=host:/FOLDER or PATH=nfs:SERVER:/FOLDER, not {text!r}."
    )


def to_yaml(objects: list[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=2**30)


def _literal(text: str) -> str:
    """Kubernetes replaces `$(NAME)` in arguments and variables, and turns `$$` into `$`."""
    return text.replace("$", "$$")


def _present(**fields: Any) -> Object:
    return {key: value for key, value in fields.items() if value}


class _Block(str):
    """Text to show line by line."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.ScalarNode:
        # kubectl reads `y` as a boolean and `1e3` as a number, which PyYAML would leave bare.
        bare = re.fullmatch(r"[A-Za-z/][\w./-]+", text, re.ASCII)
        style = "|" if isinstance(text, _Block) else None if bare else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_representer(_Block, _Dumper.text)
