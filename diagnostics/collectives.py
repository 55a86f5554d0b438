"""Reads the collectives off a compiled program, with their sizes and mesh axes."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..sharding.layout import Layout
from .hlo import Computation, Instruction, walk
from .matmuls import flops_of

_KIND = re.compile(r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|send)(-start)?")


@dataclass(frozen=True)
class Collective:
    kind: str
    axes: tuple[str, ...]
    # What one device has afterwards, such as `bf16[4096,1024]`. The compiler may combine several.
    arrays: tuple[str, ...]
    bytes: int


@dataclass
class Use:
    count: int = 0
    """How often it stands in the program."""
    per_step: float = 0
    overlapped: float = 0
    """How many of a step's calls have a matmul between their start and their end."""


def find_collectives(entry: Computation, layout: Layout) -> dict[Collective, Use]:
    found, seen = defaultdict(Use), set()
    for instruction, times, overlapped in calls_of(entry):
        if not (collective := _described(instruction, layout)):
            continue
        # A collective that is fused into several matmuls shows in each of them.
        chain = instruction.find(r'chain_id="(\d+)"')
        if not chain or (collective, chain) not in seen:
            use = found[collective]
            use.count += 1
            use.per_step += times
            use.overlapped += times if overlapped or chain else 0
        seen.add((collective, chain))
    return dict(found)


def calls_of(
    computation: Computation, times: float = 1, hidden: bool = False
) -> Iterator[tuple[Instruction, float, bool]]:
    """Each collective's first instruction, how often that runs, and whether a matmul runs before it ends."""
    ends = {each.operands[0].name: n for n, each in enumerate(computation) if each.opcode.endswith("-done")}
    for n, instruction in enumerate(computation):
        meanwhile = walk(computation[n + 1 : ends.get(instruction.name, n)])
        overlapped = hidden or any(flops_of(each) for each, _ in meanwhile)
        if _KIND.fullmatch(instruction.opcode):
            yield instruction, times, overlapped
        for inner in instruction.called:
            yield from calls_of(inner, times * instruction.trips(), overlapped)


def _described(instruction: Instruction, layout: Layout) -> Collective | None:
    kind, arrays, line = (
        instruction.opcode.removesuffix("-start"),
        instruction.results,
        instruction.attributes,
    )
    if kind == "send":
        if not (transfer := instruction.find(r'_xla_megascale_transfer_type="(\w+)"')):
            return None
        kind = transfer.lower().replace("_", "-").replace("one-to-one", "collective-permute")
        arrays, axes = arrays[:-2], _axes_between_slices(line, layout)
    else:
        operands = len(instruction.operands)
        if (
            kind != instruction.opcode and len(arrays) > operands
        ):  # Its operands come first, and counters last.
            arrays = arrays[operands : 2 * operands]
        axes = _axes(_groups(line), layout)
    size = sum(array.bits * array.size for array in arrays) // 8
    return Collective(kind, axes, tuple(array.text for array in arrays), size) if axes else None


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
    shape = layout.domain_shape if layout.device.platform == "tpu" else layout.mesh.axis_sizes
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
    between = np.floor_divide(layout.mesh.axis_sizes, layout.domain_shape)
    spans = [np.ptp(np.unravel_index(np.subtract(group, 1), between), 1) for group in set(groups)]
    if not spans:
        return layout.slow_axes
    return tuple(name for name, span in zip(layout.mesh.axis_names, np.sum(spans, 0), strict=True) if span)
