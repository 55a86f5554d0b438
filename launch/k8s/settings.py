"""What a Kubernetes job asks for, and the pods that follow from it."""

import math
from typing import Literal, NamedTuple

from pydantic import ConfigDict, Field

from ...common.errors import InputError
from ...configs.section import Count, Section, Size, Text
from ...planner.slices import parse_tpus

_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "trainium": "aws.amazon.com/neuron"}
_GKE_CHIPS = {
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "7x": "tpu7x",
}


class KubernetesSettings(Section):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    image: Text
    """An image with bash, tar and meshrun's dependencies; see docker/."""
    nodes: Size | None = None
    """How many pods. Each runs one process. For TPUs it follows from --on, but a 2x4 slice may have 2."""
    gpus: Count = 0
    """GPUs, or Trainium chips, in each pod."""
    accelerator: Literal["nvidia", "amd", "trainium"] = "nvidia"
    """What --gpus counts: nvidia, amd or trainium."""
    neuron_cores: Size = 2
    """Devices that one Trainium chip shows: 2 on trn1, 4 on trn2."""
    on: Text | None = None
    """TPUs on GKE, and how many chips in all, such as v5e:16."""
    slices: Size | None = None
    """How many TPU slices those chips make; by default as few as they can."""
    kind: Literal["job", "jobset"] | None = None
    """job or jobset. By default job, which needs no CRD, unless there are several slices."""
    name: Text | None = None
    """Of the job and all that goes with it; by default derived from run.dir."""
    context: Text | None = None
    """kubectl's context; by default the current one."""
    namespace: Text | None = None
    """By default the context's."""
    queue: Text | None = None
    """A Kueue LocalQueue."""
    volumes: dict[str, str] = Field(default_factory=dict)
    """What to mount where: PATH=pvc:CLAIM, PATH=host:FOLDER or PATH=nfs:SERVER:FOLDER."""
    resources: dict[str, str] = Field(default_factory=dict)
    """More for each pod, such as cpu=32, memory=400Gi or vpc.amazonaws.com/efa=32."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that the nodes must have."""
    tolerations: tuple[Text, ...] = ()
    """Keys of taints to tolerate, besides the accelerator's own."""
    annotations: dict[str, str] = Field(default_factory=dict)
    """For each pod."""
    service_account: Text | None = None
    """The pods' identity, for a bucket or a private registry."""
    host_network: bool = False
    """Use the node's own network, which is faster between TPU slices."""
    capabilities: tuple[Text, ...] = ()
    """Linux capabilities to add, such as IPC_LOCK for InfiniBand."""
    privileged: bool = False
    """Run privileged containers, which see all of their node's devices."""
    grace_seconds: Size = 300
    """How long a pod may take to save when it is stopped or evicted."""


class Pods(NamedTuple):
    kind: Literal["job", "jobset"]
    slices: int
    per_slice: int
    devices: int
    """That JAX sees in each pod."""
    accelerators: dict[str, str]
    node_selector: dict[str, str]
    tpu: str | None = None
    """The planner's name for the chip."""


def pods_of(s: KubernetesSettings) -> Pods:
    if not s.on:
        if not s.nodes or s.slices:
            raise InputError(
                "launch k8s needs --nodes, or for TPUs --on, such as v5e:16. --slices goes with --on."
            )
        devices = s.gpus * (s.neuron_cores if s.accelerator == "trainium" else 1)
        accelerators = {_RESOURCES[s.accelerator]: str(s.gpus)} if s.gpus else {}
        return Pods(s.kind or "job", 1, s.nodes, devices, accelerators, {})

    tpus = parse_tpus(s.on, s.slices)
    chips = math.prod(tpus.shape)
    # A host has four chips, but a lone flat slice of up to eight is one host, unless its pool was made of two.
    # Unlike Cloud TPU's own API, GKE joins only slices of several hosts, so each of several 2x4 slices takes two.
    one_host = tpus.chip.torus == 2 and chips <= 8 and tpus.slices == 1 and s.nodes != 2
    per_host = chips if one_host else min(chips, 4)
    hosts = tpus.chips // per_host
    if s.gpus:
        raise InputError(f"--on {s.on} asks for TPUs, and --gpus {s.gpus} for others. Set --gpus 0.")
    if s.nodes not in (None, hosts):
        raise InputError(f"--on {s.on} takes {hosts} nodes, not {s.nodes}. Leave --nodes out.")
    if tpus.slices > 1 and (s.kind == "job" or per_host == chips):
        raise InputError(f"{tpus}: GKE joins slices only in a JobSet, and only if each has several hosts.")
    selector = {
        "cloud.google.com/gke-tpu-accelerator": _GKE_CHIPS[tpus.chip.name],
        "cloud.google.com/gke-tpu-topology": tpus.topology,
    }
    kind = s.kind or ("jobset" if tpus.slices > 1 else "job")
    devices = per_host * tpus.chip.devices
    accelerators = {"google.com/tpu": str(per_host)}
    return Pods(kind, tpus.slices, chips // per_host, devices, accelerators, selector, tpus.chip.name)
