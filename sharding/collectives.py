"""Reads the collectives off a compiled program's text, with their sizes and mesh axes."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from .layout import Layout

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|send"
_OPERATION = re.compile(rf"= (\(.*?\)|\S+) ({_KINDS})(-start)?\(")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\]")
_BETWEEN_SLICES = re.compile(r'_xla_megascale_transfer_type="(\w+)"')


@dataclass(frozen=True)
class Collective:
    kind: str
    axes: tuple[str, ...]
    # What one device has afterwards, such as `bf16[4096,1024]`. The compiler may combine several.
    arrays: tuple[str, ...]
    bytes: int


def find_collectives(text: str, layout: Layout) -> Counter[Collective]:
    """How often each stands in the program; one inside a loop stands once."""
    found: Counter[Collective] = Counter()
    seen = set()
    for line in text.splitlines():
        if not (match := _OPERATION.search(line)):
            continue
        result, kind, start = match.groups()
        arrays = list(_ARRAY.finditer(result))
        if kind == "send":
            if not (transfer := _BETWEEN_SLICES.search(line)):
                continue
            kind = transfer[1].lower().replace("_", "-").replace("one-to-one", "collective-permute")
            arrays, axes = arrays[:-2], _axes_between_slices(line, layout)
        else:
            if start and kind != "all-reduce":  # Its result also lists the operand and some counters.
                arrays = arrays[1:2]
            axes = _axes(_groups(line), layout)
        if not axes:
            continue
        size = sum(int(a[2] or 8) * math.prod(json.loads(f"[{a[3]}]")) for a in arrays) // 8
        collective = Collective(kind, axes, tuple(array[0] for array in arrays), size)
        # A collective that is fused into several products shows in each of them.
        chain = re.search(r'chain_id="(\d+)"', line)
        if not chain or (collective, chain[1]) not in seen:
            found[collective] += 1
        seen.add((collective, chain and chain[1]))
    return found


def _groups(line: str) -> np.ndarray | None:
    """Each row lists devices that talk to each other, by their place in the mesh. None is all of them."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=(\{\{[\d,{}]*\}\})", line):
        return np.array(json.loads(listed[1].replace("{", "[").replace("}", "]")))
    if short := re.search(r"replica_groups=(\[[\d,]+\])<=(\S+)", line):
        return _iota(short[2]).reshape(json.loads(short[1]))
    if named := re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((\S+)\))? \{(.*?)\}", line):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
        ids = _iota(named[2]) if named[2] else np.arange(math.prod(sizes.values()))
        return _groups_along(ids, sizes, named[3])
    return None


def _iota(text: str) -> np.ndarray:
    """`[2,4]T(1,0)` counts to 8 in that shape and transposes it. Anything else is a plain list."""
    if not (match := re.match(r"(\[[\d,]+\])(?:T\(([\d,]+)\))?", text)):
        return np.array(json.loads(f"[{text}]"))
    shape = json.loads(match[1])
    order = json.loads(f"[{match[2]}]") if match[2] else range(len(shape))
    return np.arange(math.prod(shape)).reshape(shape).transpose(*order).ravel()


def _groups_along(ids: np.ndarray, sizes: dict[str, int], chosen: str) -> np.ndarray:
    """`'x'` is a whole axis, and `'x':(2)4` the factor 4 of it that follows a factor 2."""
    coordinates = list(np.unravel_index(np.arange(len(ids)), list(sizes.values())))
    for name, before, size in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", chosen):
        axis, size = list(sizes).index(name), int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * size)
        coordinates[axis] = coordinates[axis] - coordinates[axis] // stride % size * stride
    group = np.ravel_multi_index(coordinates, list(sizes.values()))
    return ids[np.argsort(group, kind="stable")].reshape(len(np.unique(group)), -1)


def _axes(groups: np.ndarray | None, layout: Layout) -> tuple[str, ...]:
    # TPU slices each run a program of their own, which numbers only their own devices.
    shape = layout.island_shape if layout.device.platform == "tpu" else layout.mesh.devices.shape
    places = np.unravel_index(np.arange(math.prod(shape))[None] if groups is None else groups, shape)
    return tuple(
        name for name, place in zip(layout.mesh.axis_names, places, strict=True) if np.ptp(place, 1).any()
    )


def _axes_between_slices(line: str, layout: Layout) -> tuple[str, ...]:
    """Device 7 of the second slice is 200007. `{1,2}x{0:15}` is short for a group for each of 16 devices."""
    target = line.partition("_xla_megascale_target=")[2].partition("_xla_")[0].replace("->", ",")
    short = re.findall(r"\{([\d,:]+)\}x", target)
    members, unit = (short, 1) if short else (re.findall(r"\{([\d,]+)\}", target), 100_000)
    groups = [tuple(int(member) // unit for member in re.split("[,:]", group)) for group in members]
    between = np.floor_divide(layout.mesh.devices.shape, layout.island_shape)
    spans = [np.ptp(np.unravel_index(np.subtract(group, 1), between), 1) for group in set(groups)]
    if not spans:
        return layout.slow_axes
    return tuple(name for name, span in zip(layout.mesh.axis_names, np.sum(spans, 0), strict=True) if span)
