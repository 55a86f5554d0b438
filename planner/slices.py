"""What `--on v5e:256` means: the slices that Cloud TPU offers, and their shapes."""

import itertools
import math
from dataclasses import dataclass

from ..common.errors import InputError
from .chips import ACCELERATOR_TYPES, Chip, catalogue, chip_named, parse_on

_FLAT = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
_BELOW_A_CUBE = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]
_CUBE = 4


@dataclass(frozen=True)
class TpuCluster:
    chip: Chip
    shape: tuple[int, ...]
    slices: int

    @property
    def topology(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def accelerator_type(self) -> str:
        """Google's name for one slice."""
        name, cores = ACCELERATOR_TYPES[self.chip.name]
        return f"{name}-{cores * math.prod(self.shape)}"

    @property
    def chips(self) -> int:
        return self.slices * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.chips:,} {self.chip.name} chips ({self.slices} x {self.topology})"


def parse_tpus(text: str, slices: int | None = None) -> TpuCluster:
    """The count is of all slices together. Without `slices`, the chips make as few equal ones as they can."""
    name, count = parse_on(text)
    if not (chip := chip_named(name, catalogue())).torus:
        tpus = ", ".join(each.name for each in catalogue().values() if each.torus)
        raise InputError(f"--on {text}: this needs a TPU, one of {tpus}.")
    return tpu_cluster(chip, count, slices)


def tpu_cluster(chip: Chip, count: int, slices: int | None = None) -> TpuCluster:
    shapes, fewest = slice_shapes(chip), -(-count // chip.pod)
    for parts in [slices] if slices else range(fewest, 2 * fewest + 1 if fewest > 1 else 2):
        if count % parts == 0 and count // parts in shapes:
            return TpuCluster(chip, shapes[count // parts], parts)
    parts = slices or fewest
    near = sorted(sorted(shapes, key=lambda size: abs(math.log(size * parts / count)))[:2])
    raise InputError(
        f"--on {chip.name}:{count}: no {chip.name} slice has {count / parts:g} chips. "
        f"The nearest are {' and '.join(f'{chip.name}:{size * parts}' for size in near)}."
    )


def slice_shapes(chip: Chip) -> dict[int, tuple[int, ...]]:
    """For each size of slice, its most even shape."""
    if chip.torus == 2:
        return {math.prod(shape): shape for shape in _FLAT if math.prod(shape) <= chip.pod}
    sides = range(_CUBE, 32 + 1, _CUBE)
    shapes = [*_BELOW_A_CUBE, *itertools.combinations_with_replacement(sides, 3)]
    return {math.prod(s): s for s in sorted(shapes, key=sum, reverse=True) if math.prod(s) <= chip.pod}
