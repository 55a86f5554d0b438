"""Where one device's time went in a trace. Every instant is given out once, so the shares add up to one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from ...runtime.annotations import DATA, END, PAUSE, STEP
from .operations import Operation

_ANNOTATIONS = STEP, DATA, PAUSE, END
IDLE = "idle"

type Interval = tuple[float, float, str]


def seconds_spent(profile: Any, operations: Mapping[str, Operation]) -> dict[str, float]:
    """By an operation's name, `DATA` or `IDLE`. `profile` is a `jax.profiler.ProfileData`."""
    spans = [span for span in _device_spans(profile) if span[2] in operations]
    if not spans:
        raise ValueError("the trace holds none of the step's operations")
    spans += _host_spans(profile)
    edges = sorted(edge for start, end, name in spans for edge in ((start, -1, name), (end, 1, name)))
    spent, running, before = defaultdict(float), Counter(), edges[0][0]
    for now, ending, name in edges:
        owners = [] if running[PAUSE] else _owners(running, operations)
        for owner in owners:
            spent[owner] += (now - before) / 1e9 / len(owners)
        if name == END:
            break
        running[name] -= ending
        running, before = +running, now
    return spent


def _owners(running: Counter[str], operations: Mapping[str, Operation]) -> list[str]:
    """What a matmul hides costs nothing. Nor does a collective or a wait for data that any work hides."""
    for kind in ("compute", "memory", "communication"):
        if active := [name for name in running if name in operations and operations[name].kind == kind]:
            return active
    return [DATA if running[DATA] else IDLE]


def _host_spans(profile: Any) -> Iterator[Interval]:
    for line in profile.find_plane_with_name("/host:CPU").lines:
        yield from (_span(event, event.name) for event in line.events if event.name in _ANNOTATIONS)


def _device_spans(profile: Any) -> Iterator[Interval]:
    """Of this host's first device."""
    chips = [plane for plane in profile.planes if re.fullmatch(r"/device:[TG]PU:\d+", plane.name)]
    lines = next(filter(None, (list(plane.lines) for plane in chips)), None)
    if not lines:
        yield from _cpu_spans(profile.find_plane_with_name("/host:CPU"))
    elif ops := next((line for line in lines if line.name == "XLA Ops"), None):  # A TPU's name is its text.
        yield from (_span(event, event.name.partition(" = ")[0].lstrip("%")) for event in ops.events)
    else:  # A GPU has a line of kernels for each stream.
        yield from (_span(each, dict(each.stats).get("hlo_op", "")) for line in lines for each in line.events)


def _cpu_spans(plane: Any) -> Iterator[Interval]:
    """An operation that uses several threads returns at once, and a linked event marks its real end."""
    events = [(event, dict(event.stats)) for line in plane.lines for event in line.events]
    ends = {stats.get("_c"): event.end_ns for event, stats in events if event.name.startswith("end: ")}
    begun = [(event, stats) for event, stats in events if "hlo_op" in stats]
    first = min((stats.get("device_ordinal", 0) for _, stats in begun), default=0)
    for event, stats in begun:
        if stats.get("device_ordinal", 0) == first:
            yield event.start_ns, ends.get(stats.get("_p"), event.end_ns), stats["hlo_op"]


def _span(event: Any, name: str) -> Interval:
    return event.start_ns, event.end_ns, name
