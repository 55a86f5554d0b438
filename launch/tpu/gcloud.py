"""A Cloud TPU queued resource, and every gcloud command that meshrun runs on it."""

import itertools
import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from ...common.errors import InputError, RunError
from ...planner.slices import TpuCluster, parse_tpus
from ..processes import run_tool
from .resource import LABEL, Resource, nodes_of, owner_of
from .settings import TpuSettings

PROJECT = ["gcloud", "config", "get", "project"]
STANDING = f"value(state.state,tpu.nodeSpec[0].node.labels.{LABEL})"
NODES = "value(tpu.nodeSpec[].nodeId)"
ADDRESS = "value(networkEndpoints[0].ipAddress)"
_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
    "7x": "v2-alpha-tpu7-ubuntu2404",
}
# gcloud sets none, and tries ten times: a dead host would hold up a deletion for twenty minutes.
_SSH_OPTIONS = ("ConnectTimeout=15", "ServerAliveInterval=10", "ServerAliveCountMax=6")
_TIMEOUT_SECONDS = 1800  # Deleting a large slice takes many minutes.


@dataclass(frozen=True)
class Pod:
    settings: TpuSettings
    owner: str
    """The job's name. As a label, it marks what this run has created, and so may delete."""
    found_nodes: tuple[str, ...] = ()

    @property
    def cluster(self) -> TpuCluster:
        return parse_tpus(self.settings.on, self.settings.slices)

    @property
    def workers(self) -> int:
        """Of each slice. A host has four chips, but a whole slice of up to eight flat ones."""
        chips = math.prod(self.cluster.shape)
        return 1 if self.cluster.chip.torus == 2 and chips <= 8 else chips // 4

    @property
    def nodes(self) -> tuple[str, ...]:
        """One for each slice: those that were found, or else those that `create` asks for."""
        name, slices = self.settings.name, self.cluster.slices
        return self.found_nodes or ((name,) if slices == 1 else tuple(f"{name}-{i}" for i in range(slices)))

    @property
    def hosts(self) -> list[tuple[str, int]]:
        """The node and worker of each process."""
        return [(node, worker) for node in self.nodes for worker in range(self.workers)]

    def owns(self, resource: Resource) -> bool:
        return bool(resource) and owner_of(resource) == self.owner

    def as_found(self, resource: Resource) -> "Pod":
        return Pod(self.settings, self.owner, tuple(nodes_of(resource)))

    def check_usable(self, resource: Resource) -> None:
        name, cluster, nodes = self.settings.name, self.cluster, nodes_of(resource)
        if owner_of(resource) not in (None, self.owner):
            raise InputError(
                f"{name} belongs to the job {owner_of(resource)}, which will delete it. Choose another --name."
            )
        kinds = [kind or cluster.accelerator_type for kind in nodes.values()]
        if kinds != [cluster.accelerator_type] * cluster.slices:
            found = " and ".join(f"{count} x {kind}" for kind, count in Counter(kinds).items())
            raise InputError(
                f"{name} exists as {found}, but --on {self.settings.on} is {cluster.slices} x "
                f"{cluster.accelerator_type}. Change --on, --slices or --name."
            )

    def create(self) -> list[str]:
        settings, cluster = self.settings, self.cluster
        shape = {"type": cluster.chip.name, "topology": settings.topology}
        flags = {
            **({"node-id": settings.name} if cluster.slices == 1 else {"node-count": cluster.slices}),
            **(shape if settings.topology else {"accelerator-type": cluster.accelerator_type}),
            "runtime-version": settings.runtime_version or _RUNTIMES[cluster.chip.name],
            "labels": f"{LABEL}={self.owner}",
            "spot": settings.spot,
            "reserved": settings.reserved,
            "network": settings.network,
            "subnetwork": settings.subnetwork,
            "internal-ips": settings.internal_ips,
            "service-account": settings.service_account,
        }
        # No other track has that --type. With IAP, a gcloud without the track had better fail before a slice bills.
        alpha = settings.alpha or settings.iap or flags.get("type") == "v5p"
        return [*self._command("queued-resources create", settings.name, flags, alpha), *settings.create_flag]

    def describe(self, form: str = "json") -> list[str]:
        return self._command("queued-resources describe", self.settings.name, {"format": form})

    def delete(self) -> list[str]:
        return self._command("queued-resources delete", self.settings.name, {"force": True})

    def describe_node(self, node: str, form: str = "json") -> list[str]:
        return self._command("tpu-vm describe", node, {"format": form})

    def ssh(self, node: str, worker: int | str, command: str) -> list[str]:
        """One host at a time: under `--worker=all` the hosts would share one standard input among them."""
        iap = self.settings.iap
        route = {"tunnel-through-iap": True} if iap else {"internal-ip": self.settings.internal_ips}
        words = self._command("tpu-vm ssh", node, {"worker": str(worker), **route, "command": command}, iap)
        return [*words, *(f"--ssh-flag=-o{option}" for option in _SSH_OPTIONS)]

    def _command(self, verb: str, name: str, flags: dict[str, Any], alpha: bool = False) -> list[str]:
        flags = {"zone": self.settings.zone, "project": self.settings.project, "quiet": True, **flags}
        words = (
            f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in flags.items() if value
        )
        return ["gcloud", *(["alpha"] if alpha else []), "compute", "tpus", *verb.split(), name, *words]


def gcloud(command: list[str], given: bytes = b"", seconds: float = _TIMEOUT_SECONDS) -> str:
    title = f"`{' '.join(itertools.takewhile(lambda word: not word.startswith('--'), command))}`"
    if_missing = "Install the Google Cloud CLI, and `gcloud auth login`."
    done = run_tool(command, seconds, if_missing, title, input=given)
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
