"""The catalogue of accelerators in chips.yaml, and users' additions to it."""

import functools
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from importlib import resources
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from ..common.errors import InputError
from ..common.yaml_text import parse_yaml, read_yaml
from ..configs.messages import first_problem, suggest
from ..configs.section import Section, Size

MOST_CHIPS = 999_999
# How Google's accelerator types, such as v5p-128, spell each TPU, and how many they count for one chip.
ACCELERATOR_TYPES = {
    "v4": ("v4", 2),
    "v5e": ("v5litepod", 1),
    "v5p": ("v5p", 2),
    "v6e": ("v6e", 1),
    "7x": ("tpu7x", 2),
}

# Bounded, so that no product of figures overflows.
Figure = Annotated[float, Field(ge=1e-6, le=1e12)]
Cost = Annotated[float, Field(ge=0, le=1e12)]
Count = Annotated[Size, Field(le=10**6)]


class Chip(Section):
    """A chip, and the cluster around it. Rates and sizes are for one chip, in one direction."""

    name: str
    source: str = ""
    """Where the figures come from."""
    kinds: tuple[str, ...] = ()
    """Patterns for JAX's `device_kind`."""
    jax: bool = True
    """Whether JAX has a back end for it."""
    devices: Count = 1
    """How many devices JAX sees in one chip."""
    generation: str = ""
    """Whose fitted efficiency it shares, if not that of its name."""
    tflops: dict[Literal["f32", "bf16", "fp16", "fp8", "int8", "fp4"], Figure] = Field(default={})
    """Dense peak rates, by precision."""
    measured_tflops: Figure | None = None
    """The best 16-bit matmul that has been measured."""
    pace: Figure = 1
    """Multiplies every predicted speed. A pilot run sets it."""
    matrix_side: Count = 128
    """Of the matrix unit. Narrower attention heads leave part of it idle."""
    flash: bool = True
    """Whether meshrun has a fused attention kernel for it."""
    memory_gib: Figure | None = None
    """Its memory."""
    memory_gb_per_s: Figure | None = None
    """That memory's bandwidth."""
    links: Literal["switch", "pairs", "torus", "pcie"] = "switch"
    """The fast links: NVLink has a switch, Infinity Fabric a link for each pair, and TPUs a torus."""
    link_gb_per_s: Figure | None = None
    """All of them together."""
    node: Count | None = None
    """Chips that the fast links join, unless they are a torus."""
    torus: Annotated[int, Field(ge=0, le=3)] = 0
    """A torus's dimensions, 2 or 3."""
    pod: Annotated[int, Field(ge=0)] = 0
    """Chips in its largest slice."""
    fabric: Literal["infiniband", "roce", "dcn"] = "infiniband"
    """The network between nodes or slices."""
    network_gbit_per_s: Figure | None = None
    """Its bandwidth."""
    topology: Literal["fat-tree", "dragonfly", "torus"] = "fat-tree"
    """Its shape."""
    group: Count = 32
    """Nodes under one leaf switch, or in one group of a dragonfly."""
    oversubscription: Annotated[Figure, Field(ge=1)] = 1
    """How many times less bandwidth leaves a group than its nodes have."""
    host_gb_per_s: Figure = 16
    """Between the chip and its host's memory."""
    storage_mb_per_s: Figure = 100
    """At which checkpoints are written."""
    usd_per_hour: Cost | None = None
    """Its rent."""
    purchase_usd: Cost | None = None
    """Its price, with its share of the host."""
    upkeep: Cost = 0.1
    """Space, network and staff for a year, as a share of that price."""
    watts: Figure | None = None
    """Its rated power."""
    power_overhead: Annotated[Figure, Field(ge=1)] = 1.5
    """The site's power over the chips' own: hosts, network and cooling."""
    usd_per_kwh: Cost = 0.1
    """What an owner pays for electricity."""
    kg_co2_per_kwh: Cost = 0.475
    """Of the grid. The default is CodeCarbon's world average."""
    hours_between_failures: Figure = 50_700
    """Of one chip. The default is from Llama 3's 419 stops in 54 days on 16,384 GPUs (arXiv:2407.21783)."""
    restart_seconds: Cost = 300
    """From a failure to the next step."""

    @model_validator(mode="after")
    def _whole_torus(self) -> Self:
        if (self.links == "torus") != (self.torus > 1 and self.pod >= 4):
            raise ValueError("`links: torus` goes with a `torus` of 2 or 3, and a `pod` of 4 or more")
        return self

    @property
    def peak_tflops(self) -> float:
        """In 16 bits, the usual yardstick of MFU whatever the run's precision."""
        return self.tflops.get("bf16") or self.tflops.get("fp16") or self.need("tflops.bf16")

    def matches(self, device_kind: str) -> bool:
        return any(fnmatchcase(device_kind, pattern) for pattern in self.kinds)

    def need(self, key: str) -> float:
        if (figure := getattr(self, key, None)) is None:
            absent = "" if self.jax else f"JAX has no back end for {self.name}, so meshrun cannot run on it. "
            raise InputError(f"{absent}No {key} is known for {self.name}. Give it: --assume {key}=NUMBER.")
        return figure

    def changed(self, figures: Mapping[str, Any], origin: str) -> "Chip":
        """`tflops.fp8` changes one rate."""
        rates = {key.removeprefix("tflops."): x for key, x in figures.items() if key.startswith("tflops.")}
        keys = dict(self) | {key: x for key, x in figures.items() if not key.startswith("tflops.")}
        if rates and isinstance(keys["tflops"], dict):
            keys["tflops"] = keys["tflops"] | rates
        try:
            chip = Chip.model_validate(keys)
        except ValidationError as error:
            kind, key, sentence = first_problem(error)
            if kind == "extra_forbidden":
                sentence = (
                    f"{key}: no such figure.{suggest(key, Chip.model_fields)} docs/hardware.md lists them."
                )
            raise InputError(f"{origin}: {sentence}") from None
        if self.measured_tflops and chip.tflops != self.tflops and "measured_tflops" not in figures:
            scaled = self.measured_tflops * chip.peak_tflops / self.peak_tflops
            return chip.model_copy(update={"measured_tflops": scaled})
        return chip


type Catalogue = Mapping[str, Chip]


@functools.cache
def catalogue() -> Catalogue:
    text = resources.files(__package__).joinpath("chips.yaml").read_bytes()
    return _extended({}, parse_yaml(text, "chips.yaml"), "chips.yaml")


def catalogue_with(file: str) -> Catalogue:
    return _extended(catalogue(), read_yaml(file, file, "Name a YAML file of chips."), file)


def parse_on(text: str, count_is_optional: bool = False) -> tuple[str, int]:
    """A chip's name and how many chips, from `v5p:64` or from Google's `v5p-128`."""
    if found := _accelerator_type(text):
        return found
    match = re.fullmatch(r"([^:]+)(?::([1-9]\d{0,5}))?", text)
    if not match or not (match[2] or count_is_optional):
        raise InputError(
            f"--on {text}: write a chip and how many of them, up to {MOST_CHIPS:,}, such as h100:512 or v5e:256."
        )
    return match[1], int(match[2] or MOST_CHIPS)


def _accelerator_type(text: str) -> tuple[str, int] | None:
    for chip, (name, cores) in ACCELERATOR_TYPES.items():
        if match := re.fullmatch(rf"(?:tpu-?)?(?:{chip}|{name})-([1-9]\d{{0,5}})", text.lower()):
            if int(match[1]) % cores:
                raise InputError(
                    f"--on {text} counts cores, and a {chip} chip has {cores}. To count chips, write {chip}:{match[1]}."
                )
            return chip, int(match[1]) // cores
    return None


def chip_named(name: str, chips: Catalogue) -> Chip:
    short = name.lower().removeprefix("tpu-").removeprefix("tpu").replace("a100-80gb", "a100")
    makers = (chip for key, chip in chips.items() if not chip.jax and short in key.split("-", 1))
    if chip := chips.get(name.lower()) or chips.get(short) or next(makers, None):
        return chip
    raise InputError(
        f"{name} is not in the catalogue.{suggest(short, chips)} It has {', '.join(chips)}; --hardware adds your own."
    )


def find_chip(device_kind: str) -> Chip | None:
    return next((chip for chip in catalogue().values() if chip.matches(device_kind)), None)


def peak_flops(device_kind: str) -> float | None:
    """FLOP/s of one JAX device."""
    chip = find_chip(device_kind)
    return chip and 1e12 * chip.peak_tflops / chip.devices


def _extended(known: Catalogue, entries: Any, origin: str) -> Catalogue:
    chips = dict(known)
    if not (entries and isinstance(entries, dict) and all(isinstance(x, dict) for x in entries.values())):
        raise InputError(
            f"{origin} must map names to figures, as in `mine: {{like: h100, usd_per_hour: 2}}`."
        )
    for given, entry in entries.items():
        name, figures = str(given).lower(), {str(key): value for key, value in entry.items()}
        base = chip_named(str(figures.pop("like")), chips) if "like" in figures else chips.get(name)
        kin = {"generation": base.generation or base.name} if base else {}
        chips[name] = (base or Chip(name=name)).changed(kin | figures | {"name": name}, f"{origin}, {given}")
    return chips
