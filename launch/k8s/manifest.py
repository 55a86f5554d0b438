"""The objects of a Kubernetes job."""

import base64
import functools
import itertools
import re
from typing import Any

import yaml

from ...common.errors import InputError
from ..job import Job
from . import failures
from .settings import KubernetesSettings, pods_of

type Object = dict[str, Any]

LABEL = "meshrun/job"
SLICE_LABEL = "jobset.sigs.k8s.io/job-index"
_NODE_POOL = "cloud.google.com/gke-nodepool"
_PORT = 8482  # JAX's own choice on TPUs, so libtpu leaves it free.
_NEURON_PORT = 8477
# `kubectl apply` copies an object, in base64, into an annotation of at most 256 KiB.
_PART_BYTES = 190_000


class Manifest:
    def __init__(self, job: Job, settings: KubernetesSettings, *, old_jobset: bool = False) -> None:
        self.job, self.settings, self.pods = job, settings, pods_of(settings)
        self.name, self.old_jobset = settings.name or job.name, old_jobset

    def objects(self) -> list[Object]:
        """The snapshot comes last, where it is out of a reader's way."""
        if self.pods.kind == "jobset":
            return [self._jobset(), *self._snapshot]
        spec = self._job_spec(failures.of_job(self.job))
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
        own, of_jobs = failures.of_jobset(self.job, old=self.old_jobset)
        template = {"spec": self._job_spec(of_jobs)}
        spec = {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": own,
            "replicatedJobs": [{"name": "slice", "replicas": self.pods.slices, "template": template}],
        }
        jobset = self._workload("jobset.x-k8s.io/v1alpha2", "JobSet", spec)
        if self._needs_whole_pools:
            jobset["metadata"]["annotations"] = {"alpha.jobset.sigs.k8s.io/exclusive-topology": _NODE_POOL}
        return jobset

    @property
    def _needs_whole_pools(self) -> bool:
        """A node pool is one TPU slice, which libtpu cannot form from hosts of two pools."""
        return bool(self.pods.tpu) and self.pods.per_slice > 1

    def _one_pool(self) -> Object:
        """What a JobSet's annotation does: the pods stay together, and no other job takes half of their pool."""

        def required(*expressions: Object, **term: Any) -> Object:
            term |= {"topologyKey": _NODE_POOL, "labelSelector": {"matchExpressions": list(expressions)}}
            return {"requiredDuringSchedulingIgnoredDuringExecution": [term]}

        return {
            "podAffinity": required({"key": LABEL, "operator": "In", "values": [self.name]}),
            "podAntiAffinity": required(
                {"key": LABEL, "operator": "Exists"},
                {"key": LABEL, "operator": "NotIn", "values": [self.name]},
                namespaceSelector={},  # Every namespace.
            ),
        }

    def _job_spec(self, on_failure: Object) -> Object:
        metadata = _present(labels={LABEL: self.name}, annotations=self.settings.annotations)
        return {
            "completionMode": "Indexed",
            "completions": self.pods.per_slice,
            "parallelism": self.pods.per_slice,
            **on_failure,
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
            # The scheduler then keeps pods that could want this port off one node.
            ports=s.host_network and [{"containerPort": _PORT, "hostPort": _PORT}],
            securityContext=_present(
                privileged=s.privileged, capabilities=_present(add=list(s.capabilities))
            ),
            volumeMounts=[{"name": name, "mountPath": path} for name, path, _ in volumes],
        )
        return _present(
            restartPolicy="Never",
            subdomain=self.name,
            hostNetwork=s.host_network,
            # Otherwise the pods would ask the node's DNS, which doesn't know their names.
            dnsPolicy=s.host_network and "ClusterFirstWithHostNet",
            # As process 1, a worker would miss a SIGTERM that came before it had set a handler.
            shareProcessNamespace=True,
            terminationGracePeriodSeconds=s.grace_seconds,
            serviceAccountName=s.service_account,
            nodeSelector=self.pods.node_selector | s.node_selector,
            affinity=self._needs_whole_pools and self.pods.kind == "job" and self._one_pool(),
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
