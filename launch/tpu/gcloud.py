"""A Cloud TPU queued resource, and every gcloud command that meshrun runs on it."""

import json
import math
from dataclasses import dataclass
from typing import Any

from ...common.errors import InputError, RunError
from ...planner.slices import TpuCluster, parse_tpus
from ..processes import run_tool
from .settings import TpuSettings

LABEL = "meshrun"
PROJECT = ["gcloud", "config", "get", "project"]
STANDING = f"value(state.state,tpu.nodeSpec[0].node.labels.{LABEL})"
ADDRESS = "value(networkEndpoints[0].ipAddress)"
# Google's name for the chip, what its slice names count for each chip, and the runtime for JAX.
_CHIPS = {
    "v4": ("v4", 2, "tpu-ubuntu2204-base"),
    "v5e": ("v5litepod", 1, "v2-alpha-tpuv5-lite"),
    "v5p": ("v5p", 2, "v2-alpha-tpuv5"),
    "v6e": ("v6e", 1, "v2-alpha-tpuv6e"),
    "7x": ("tpu7x", 2, "v2-alpha-tpu7-ubuntu2404"),
}
_TIMEOUT_SECONDS = 1800  # Deleting a large slice takes many minutes.

type Resource = dict[str, Any]


@dataclass(frozen=True)
class Pod:
    settings: TpuSettings
    owner: str
    """The job's name. As a label, it marks what this run has created, and so may delete."""
    node: str = ""
    """What someone else's resource calls its nodes, if not by its own name."""

    @property
    def cluster(self) -> TpuCluster:
        return parse_tpus(self.settings.on, self.settings.slices)

    @property
    def accelerator_type(self) -> str:
        name, cores, _ = _CHIPS[self.cluster.chip.name]
        return f"{name}-{cores * math.prod(self.cluster.shape)}"

    @property
    def workers(self) -> int:
        """Of each slice. A host has four chips, but a whole slice of up to eight flat ones."""
        chips = math.prod(self.cluster.shape)
        return 1 if self.cluster.chip.torus == 2 and chips <= 8 else chips // 4

    @property
    def nodes(self) -> list[str]:
        """One for each slice."""
        name, slices = self.node or self.settings.name, self.cluster.slices
        return [name] if slices == 1 else [f"{name}-{index}" for index in range(slices)]

    @property
    def hosts(self) -> list[tuple[str, int]]:
        """The node and worker of each process."""
        return [(node, worker) for node in self.nodes for worker in range(self.workers)]

    def owns(self, resource: Resource) -> bool:
        return bool(resource) and _owner(resource) == self.owner

    def as_found(self, resource: Resource) -> "Pod":
        """Refuses an existing resource that the job cannot use."""
        name, spec = self.settings.name, resource["tpu"]["nodeSpec"][0]
        if _owner(resource) not in (None, self.owner):
            raise InputError(
                f"{name} belongs to the job {_owner(resource)}, which will delete it. Choose another --name."
            )
        several = spec.get("multisliceParams", {})
        found = several.get("nodeCount", 1), spec["node"].get("acceleratorType", self.accelerator_type)
        if found != (self.cluster.slices, self.accelerator_type):
            raise InputError(
                f"{name} exists as {found[0]} x {found[1]}, but --on {self.settings.on} is "
                f"{self.cluster.slices} x {self.accelerator_type}. Change --on or --name."
            )
        return Pod(self.settings, self.owner, spec.get("nodeId") or several.get("nodeIdPrefix", ""))

    def create(self) -> list[str]:
        settings, slices = self.settings, self.cluster.slices
        flags = {
            **({"node-id": settings.name} if slices == 1 else {"node-count": slices}),
            "accelerator-type": self.accelerator_type,
            "runtime-version": settings.runtime_version or _CHIPS[self.cluster.chip.name][2],
            "labels": f"{LABEL}={self.owner}",
            "spot": settings.spot,
            "reserved": settings.reserved,
            "network": settings.network,
            "subnetwork": settings.subnetwork,
            "internal-ips": settings.internal_ips,
            "service-account": settings.service_account,
        }
        return [*self._command("queued-resources create", settings.name, flags), *settings.create_flag]

    def describe(self, form: str = "json") -> list[str]:
        return self._command("queued-resources describe", self.settings.name, {"format": form})

    def delete(self) -> list[str]:
        return self._command("queued-resources delete", self.settings.name, {"force": True})

    def describe_node(self, node: str, form: str = "json") -> list[str]:
        return self._command("tpu-vm describe", node, {"format": form})

    def ssh(self, node: str, worker: int | str, command: str) -> list[str]:
        """One host at a time: under `--worker=all` the hosts would share one standard input among them."""
        flags = {"worker": str(worker), "internal-ip": self.settings.internal_ips, "command": command}
        return self._command("tpu-vm ssh", node, flags)

    def _command(self, verb: str, name: str, flags: dict[str, Any]) -> list[str]:
        flags = {"zone": self.settings.zone, "project": self.settings.project, "quiet": True, **flags}
        words = (
            f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags.items() if value
        )
        return ["gcloud", "compute", "tpus", *verb.split(), name, *words]


def _owner(resource: Resource) -> str | None:
    return resource["tpu"]["nodeSpec"][0]["node"].get("labels", {}).get(LABEL)


def gcloud(command: list[str], given: bytes = b"") -> str:
    title, if_missing = f"`{' '.join(command[:6])}`", "Install the Google Cloud CLI, and `gcloud auth login`."
    done = run_tool(command, _TIMEOUT_SECONDS, if_missing, title, input=given)
    if done.returncode:
        raise RunError(f"{title} failed: {done.stderr.decode(errors='replace').strip()[-1000:]}")
    return done.stdout.decode(errors="replace")


def described(command: list[str]) -> Resource:
    """Empty if there is no such thing. Any other failure raises, as it says nothing about what exists."""
    try:
        return json.loads(gcloud(command))
    except RunError as error:
        if "NOT_FOUND" in str(error):
            return {}
        raise
