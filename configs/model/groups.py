"""A stack as groups of layers, each a pattern that repeats. Checkpoints name and stack their weights by this."""

import functools
import itertools
from collections import Counter
from typing import NamedTuple

_LONGEST_PATTERN = 16


class Run(NamedTuple):
    """Layers of one kind that follow each other in a pattern. Those of all repeats are stacked together."""

    name: str
    kind: str
    length: int
    layers: tuple[int, ...]


class Group(NamedTuple):
    runs: tuple[Run, ...]
    repeats: int
    layers: range


@functools.lru_cache(16)
def group_layers(kinds: tuple[str, ...]) -> tuple[Group, ...]:
    """From the first layer on, takes the shortest pattern whose repeats reach furthest."""
    groups, start, seen = [], 0, Counter[str]()
    while start < len(kinds):
        reaches = {period: _reach(kinds, start, period) for period in range(1, _LONGEST_PATTERN + 1)}
        period = max(reaches, key=lambda each: reaches[each] if reaches[each] > each else 0)
        layers, runs, offset = range(start, start + reaches[period]), [], 0
        for kind, alike in itertools.groupby(kinds[start : start + period]):
            length, seen[kind] = len([*alike]), seen[kind] + 1
            own = tuple(first + offset + n for first in layers[::period] for n in range(length))
            runs.append(Run(kind if seen[kind] == 1 else f"{kind}_{seen[kind]}", kind, length, own))
            offset += length
        groups.append(Group(tuple(runs), len(layers) // period, layers))
        start = layers.stop
    return tuple(groups)


def main_group(groups: tuple[Group, ...]) -> Group:
    """The one that a pipeline divides among its stages."""
    return max(groups, key=lambda group: (group.repeats > 1, len(group.layers)))


def _reach(kinds: tuple[str, ...], start: int, period: int) -> int:
    stop = start + period
    while kinds[stop : stop + period] == kinds[start : start + period]:
        stop += period
    return stop - start
