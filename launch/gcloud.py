"""A Cloud TPU queued resource, and every gcloud command that meshrun runs on it."""

import json
import math
import re
import subprocess
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from ..configs.errors import InputError, RunError
from ..configs.section import Positive, Section, Size, Text
from ..planner.slices import TpuCluster, parse_tpus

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
_FORMS = {
    "name": (
        r"[a-z]([-a-z0-9]{0,56}[a-z0-9])?",
        "up to 58 lower-case letters, digits and hyphens, such as my-pod",
    ),
    "zone": (r"[a-z]+-[a-z]+\d+-[a-z0-9]+", "a zone, such as us-east5-a"),
    "project": (r"([-a-z0-9.]+:)?[a-z][-a-z0-9]{4,28}[a-z0-9]", "a project's ID, such as my-project"),
}
_TIMEOUT_SECONDS = 1800  # Deleting a large slice takes many minutes.

type Resource = dict[str, Any]


class TpuSettings(Section):
    name: Text
    """Of the queued resource. One that exists is used, and kept unless this run created it."""
    zone: Text
    """Such as us-east5-a."""
    on: Text
    """The chip and how many in all, such as v5e:16."""
    slices: Size | None = None
    """How many equal slices the chips make; by default as few as possible."""
    project: Text | None = None
    """By default gcloud's own."""
    spot: bool = False
    """Use Spot capacity, which is cheaper and gets pre-empted."""
    reserved: bool = False
    """Use the project's reservation."""
    runtime_version: Text | None = None
    """The hosts' image; by default the chip's usual one for JAX."""
    network: Text | None = None
    """The VPC network."""
    subnetwork: Text | None = None
    """Its subnetwork."""
    internal_ips: bool = False
    """Give the hosts no public address. Launch from inside their network."""
    service_account: Text | None = None
    """The hosts' identity, which needs the run's bucket and the right to delete TPUs."""
    create_flag: tuple[Annotated[str, Field(pattern="^--")], ...] = ()
    """A further flag for `queued-resources create`, as in --create-flag=--tags=training."""
    poll_seconds: Positive = 30
    """How often the supervisor looks at the slice."""

    @field_validator(*_FORMS)
    @classmethod
    def _google_takes(cls, text: str | None, info: Any) -> str | None:
        pattern, form = _FORMS[info.field_name]
        if text is not None and not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"Google Cloud would refuse {text!r}. Write {form}")
        return text

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.spot and self.reserved:
            raise ValueError("capacity is either --spot or --reserved. Choose one")
        if any(flag.startswith("--labels") for flag in self.create_flag):
            raise ValueError(
                "--labels would replace the label by which meshrun knows what to delete. Drop it"
            )
        return self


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
    try:
        done = subprocess.run(command, input=given, capture_output=True, timeout=_TIMEOUT_SECONDS)
    except FileNotFoundError:
        raise InputError(
            "gcloud is not on PATH. Install the Google Cloud CLI, and `gcloud auth login`."
        ) from None
    except subprocess.TimeoutExpired:
        raise RunError(f"`{' '.join(command[:6])}` did not answer.") from None
    if done.returncode:
        raise RunError(
            f"`{' '.join(command[:6])}` failed: {done.stderr.decode(errors='replace').strip()[-1000:]}"
        )
    return done.stdout.decode(errors="replace")


def described(command: list[str]) -> Resource:
    """Empty if there is no such thing. Any other failure raises, as it says nothing about what exists."""
    try:
        return json.loads(gcloud(command))
    except RunError as error:
        if "NOT_FOUND" in str(error):
            return {}
        raise
