"""Devices to compile for, of TPUs that are not here."""

import importlib.util
import os
from typing import Any

from jax.experimental import topologies

from ..configs import InputError

# libtpu asks a metadata server about its host unless it is told, and lets only one process load it.
_NO_HARDWARE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def absent_tpus(chip: str, shape: tuple[int, ...], slices: int) -> list[Any]:
    if not importlib.util.find_spec("libtpu"):
        raise InputError("Compiling for TPUs needs their compiler. Install meshrun's `tpu` extra, on Linux.")
    os.environ.update(_NO_HARDWARE | os.environ)
    # A side closes into a ring if it spans a whole flat pod, or if the slice is made of whole cubes.
    wrap = [side == 16 for side in shape] + [False] if len(shape) == 2 else [min(shape) >= 4] * 3
    return topologies.get_topology_desc(
        f"{'tpu7x' if chip == '7x' else chip}:{'x'.join(map(str, shape))}",
        "tpu",
        chip_config_name="megacore" if chip in ("v4", "v5p") else "default",
        chips_per_host_bounds=(min(shape[0], 2), min(shape[1], 2), 1),
        num_slices=slices,
        wrap=wrap,
    ).devices
