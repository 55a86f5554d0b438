"""How much of the hardware's peak real runs reach. benchmarks/planner_accuracy.py fits efficiency.yaml."""

import functools
from dataclasses import dataclass, field
from importlib import resources

import yaml

from .chips import Chip

# Power holds a GPU's best matmul below its peak: the A100's to 87%, the H100's to 80% and the B200's to 78%.
_USUAL_BEST = 0.8


@dataclass(frozen=True)
class Efficiency:
    """The defaults are what the fit starts from, and is drawn back to."""

    matmuls: float = 0.95
    """A model's matmuls, over the chip's best one: a GPU's as measured, and a TPU's peak."""
    short_sides: float = 0.3
    """An expert's matmul takes twice as long where one side is so many times the chip's TFLOP/s."""
    attention: float = 0.6
    """Fused attention, over the matmuls."""
    experts: float = 0.8
    """Grouped matmuls with their sorting, over plain ones."""
    quantised: float = 0.8
    """Matmuls in 8 bits or fewer with their scaling, over what the higher peak would give."""
    passes: float = 2.0
    """How often a pass through a layer moves each activation, at the memory's peak rate."""
    links: float = 0.8
    """A collective's bandwidth, over that of the links."""
    in_background: float = 0.15
    """The share of the time of gathering weights and summing gradients that compute fails to hide."""
    in_line: float = 0.6
    """The same for activations, which the next matmul waits for."""
    stragglers: float = 0.005
    """The slowest device's delay, as a share of the step, for each doubling of the domains."""
    generations: dict[str, float] = field(default_factory=dict)
    """A factor on `matmuls` for each generation of chip that has published runs."""
    error: float = 0.2
    """Nine in ten published runs were within this, when their source was left out of the fit."""

    def of_matmuls(self, chip: Chip) -> float:
        measured = chip.measured_tflops and chip.measured_tflops / chip.peak_tflops
        best = 1 if chip.torus else measured or _USUAL_BEST
        return min(best * self.matmuls * self.generations.get(generation_of(chip), 1), measured or 1)


def generation_of(chip: Chip) -> str:
    return chip.generation or chip.name


@functools.cache
def fitted() -> Efficiency:
    return Efficiency(**yaml.safe_load(resources.files(__package__).joinpath("efficiency.yaml").read_text()))
