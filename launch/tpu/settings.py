"""What a job on Cloud TPU asks for."""

import math
import re
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from ...configs.section import Positive, Section, Size, Text
from ...planner.slices import parse_tpus

_FORMS = {
    "name": (
        r"[a-z]([-a-z0-9]{0,56}[a-z0-9])?",
        "up to 58 lower-case letters, digits and hyphens, such as my-pod",
    ),
    "zone": (r"[a-z]+-[a-z]+\d+-[a-z0-9]+", "a zone, such as us-central1-a"),
    "project": (r"([-a-z0-9.]+:)?[a-z][-a-z0-9]{4,28}[a-z0-9]", "a project's ID, such as my-project"),
    "topology": (r"[1-9]\d?(x[1-9]\d?){1,2}", "a slice's sides in chips, such as 4x4x12"),
}


class TpuSettings(Section):
    name: Text
    """Of the queued resource. One that exists is used, and kept unless this run created it."""
    zone: Text
    """One that offers the chip, such as us-central1-a for v5e."""
    on: Text
    """The chip and how many in all, such as v5e:16; or Google's name for as many, v5litepod-16."""
    slices: Size | None = None
    """How many equal slices the chips make; by default as few as possible."""
    topology: Text | None = None
    """The shape of each v4 or v5p slice, such as 4x4x12; by default Google's for its size."""
    project: Text | None = None
    """By default gcloud's own."""
    spot: bool = False
    """Use Spot capacity, which is cheaper and gets preempted."""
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
    iap: bool = False
    """Reach the hosts through Identity-Aware Proxy, with `gcloud alpha`."""
    service_account: Text | None = None
    """The hosts' identity, which needs the run's bucket and the right to delete TPUs."""
    create_flag: tuple[Annotated[str, Field(pattern="^--")], ...] = ()
    """A further flag for `queued-resources create`, as in --create-flag=--tags=training."""
    alpha: bool = False
    """Create the slice with `gcloud alpha`, which takes further flags, such as those of flex-start."""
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
        if self.topology:
            self._check_topology(self.topology)
        return self

    def _check_topology(self, topology: str) -> None:
        cluster, sides = parse_tpus(self.on, self.slices), [int(side) for side in topology.split("x")]
        if cluster.chip.name not in ("v4", "v5p"):
            raise ValueError(f"gcloud has a choice of shapes for v4 and v5p only. Drop --topology {topology}")
        if len(sides) != cluster.chip.torus or math.prod(sides) != math.prod(cluster.shape):
            raise ValueError(
                f"--topology {topology} is no shape of the {math.prod(cluster.shape)} chips in each slice of "
                f"--on {self.on}. Write one such as {cluster.topology}"
            )
