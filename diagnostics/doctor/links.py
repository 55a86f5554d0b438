"""All-reduces within each host and between hosts: their bandwidth, and whether their sums are right."""

# To Pyright, `jax.Device` is a variable.
# pyright: reportInvalidTypeForm=false

import socket
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float

from ...planner.chips import find_chip
from ...runtime import hosts
from ...runtime.devices import best_time

type Reach = Literal["within", "between"]

_OF_PEERS = 0.5
_OF_PEAK = 0.1  # A few chips use only a few of their links.


@dataclass(frozen=True)
class Link:
    span: Reach
    host: str
    devices: int
    gb_per_s: float
    """Bus bandwidth, as nccl-tests define it: what each device would send in a ring."""
    peak_gb_per_s: float | None
    sums_right: bool

    def __str__(self) -> str:
        return (
            f"The all-reduce {'within' if self.span == 'within' else 'between hosts, seen from'} {self.host}"
        )


def devices_by_host() -> dict[str, list[jax.Device]]:
    host_of = dict(hosts.gather((jax.process_index(), socket.gethostname())))
    grouped = defaultdict(list)
    for device in jax.devices():
        grouped[host_of[device.process_index]].append(device)
    return grouped


def missing_devices(grouped: dict[str, list[jax.Device]]) -> Iterator[str]:
    counts = Counter(map(len, grouped.values()))
    usual = max(counts, key=lambda count: (counts[count], count))
    for host, devices in grouped.items():
        if len(devices) != usual:
            yield f"{host} has {len(devices)} device(s), where other hosts have {usual}."


def survey(grouped: dict[str, list[jax.Device]]) -> list[Link]:
    mesh = Mesh(np.array(list(grouped.values())), ("between", "within"))
    spans: list[Reach] = [span for span in ("within", "between") if mesh.shape[span] > 1]
    seen = [Link(**link) for span in spans for link in hosts.gather(asdict(_measure(mesh, span)))]
    # One line for each host, however many processes it runs, and a wrong sum before a right one.
    return list(
        {(link.span, link.host): link for link in sorted(seen, key=lambda x: not x.sums_right)}.values()
    )


def faults(links: list[Link], platform: str) -> Iterator[str]:
    yield from (f"{link} gives wrong sums." for link in links if not link.sums_right)
    # Between hosts all wait for the slowest, and on CPUs the figure is that of the scheduler.
    if platform != "cpu" and (within := [link for link in links if link.span == "within"]):
        usual = statistics.median_high(link.gb_per_s for link in within)
        for link in within:
            if link.gb_per_s < _OF_PEERS * usual:
                yield f"{link} is slow: {link.gb_per_s:.4g} GB/s, where other hosts reach {usual:.4g}."


def warnings(links: list[Link]) -> Iterator[str]:
    """No fault: the same chip is also sold on cards without its fast links."""
    for link in links:
        if link.peak_gb_per_s and link.gb_per_s < _OF_PEAK * link.peak_gb_per_s:
            yield f"{link} reaches {link.gb_per_s:.4g} GB/s, on chips whose links can carry {link.peak_gb_per_s:g}."


def all_reduce(x: Float[Array, "1 1 words"], span: Reach) -> Float[Array, "1 1 words"]:
    return jax.lax.psum(x, span)


def _measure(mesh: Mesh, span: Reach) -> Link:
    device, members, spec = jax.local_devices()[0], mesh.shape[span], P("between", "within")
    words, calls = (1 << 18, 1) if device.platform == "cpu" else (1 << 26, 4)
    # Small integers, whose sums are exact in any order.
    weights = 1 + np.arange(mesh.size, dtype=np.float32).reshape(*mesh.devices.shape, 1) % 61
    pattern = (np.arange(words, dtype=np.int32) % 13).astype(np.float32)
    x = jax.make_array_from_callback(
        (*mesh.devices.shape, words), NamedSharding(mesh, spec), lambda index: weights[index] * pattern
    )
    reduce = jax.jit(jax.shard_map(lambda x: all_reduce(x, span), mesh=mesh, in_specs=spec, out_specs=spec))
    hosts.barrier("all-reduce")
    seconds, total, _ = best_time(lambda _: reduce(x), x, calls)

    sums = np.broadcast_to(weights.sum(mesh.axis_names.index(span), keepdims=True), weights.shape)
    chip = find_chip(device.device_kind) if span == "within" else None
    return Link(
        span=span,
        host=socket.gethostname(),
        devices=members,
        gb_per_s=2 * (members - 1) / members * pattern.nbytes / seconds / 1e9,
        peak_gb_per_s=chip and chip.need("link_gb_per_s") / chip.devices,
        sums_right=all(np.array_equal(s.data, sums[s.index] * pattern) for s in total.addressable_shards),
    )
