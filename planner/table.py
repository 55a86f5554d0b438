"""Plans side by side, as text and in a notebook."""

import html
import shlex
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from ..common.tables import Table
from .cluster import AXES
from .question import Plan

type TableRow = tuple[str, Callable[[Plan], Any], str]


class Plans(list[Plan]):
    """Each is what `meshrun plan --json` prints."""

    def __repr__(self) -> str:
        lines = [repr(self._comparison())]
        for plan in self:
            if "size_overrides" in plan:
                lines.append(f"\nThe best run on {plan['on']}:\n  {shlex.join(plan['size_overrides'])}")
            lines.append(f"\nLayouts on {plan['on']}:")
            lines += (f"{mfu:>7} {gib:>6} GiB  {overrides}" for overrides, mfu, gib in _layouts(plan))
            lines += (
                textwrap.fill(x, 110, subsequent_indent="  ", break_on_hyphens=False) for x in _notes(plan)
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [self._comparison()._repr_html_()]
        for plan in self:
            parts.append(Table([f"layouts on {plan['on']}", "MFU", "GiB"], _layouts(plan))._repr_html_())
            parts += (f"<p>{html.escape(note)}</p>" for note in _notes(plan))
        return "".join(parts)

    def _comparison(self) -> Table:
        rows = []
        for label, read, pattern in _rows(self) if self else ():
            if any(read(plan) is not None for plan in self):
                rows.append([label, *(_cell(read(plan), pattern) for plan in self)])
        return Table(["", *(plan["on"] for plan in self)], rows)


def _rows(plans: list[Plan]) -> Iterator[TableRow]:
    def key(name: str) -> Callable[[Plan], Any]:
        return lambda plan: plan.get(name)

    def between(name: str) -> Callable[[Plan], Any]:
        return lambda plan: plan[name] and " to ".join(map(_figure, plan[name]))

    def part(*path: str) -> Callable[[Plan], Any]:
        return lambda plan: (
            (plan[path[0]][path[1]].get(path[2]) if path[2:] else plan[path[0]][path[1]]) or None
        )

    def owned(index: int, name: str) -> Callable[[Plan], Any]:
        return lambda plan: plan["owning"][index][name] if plan["owning"] else None

    if "loss" in plans[0]:
        yield "parameters", key("parameters"), "{:,}"
        yield "tokens", key("tokens"), "{:,.0f}"
        yield "  a parameter", lambda plan: plan["tokens"] / plan["parameters"], "{}"
        yield "loss", key("loss"), "{:.4f}"
        yield "  nine times in ten", key("loss_range"), "{0[0]:.4f} to {0[1]:.4f}"
    yield "fits", lambda plan: "yes" if plan["fits"] else "NO", "{}"
    yield "memory a chip, GiB", lambda plan: f"{plan['memory_gib']:,.1f} of {plan['capacity_gib']:.1f}", "{}"
    yield from (
        (f"  {name}", part("memory_parts_gib", name), "{:,.2f}") for name in plans[0]["memory_parts_gib"]
    )
    yield "step, s", key("step_seconds"), "{}"
    yield "  nine times in ten", between("step_seconds_range"), "{}"
    yield "  compute", part("step_parts_seconds", "compute"), "{}"
    yield "  memory traffic", part("step_parts_seconds", "memory"), "{}"
    yield from (
        (f"  waiting for {axis}", part("step_parts_seconds", "communication", axis), "{}") for axis in AXES
    )
    yield "  pipeline bubble", part("step_parts_seconds", "bubble"), "{}"
    yield "  stragglers", part("step_parts_seconds", "stragglers"), "{}"
    yield from ((f"  {name}", part("step_parts_seconds", name), "{}") for name in ("teacher", "sampling"))
    yield "bound by", key("bound_by"), "{}"
    yield "tokens a second", key("tokens_per_s"), "{}"
    yield "  a chip", key("tokens_per_s_per_chip"), "{}"
    yield "MFU", lambda plan: f"{plan['mfu']:.1%} ± {100 * plan['mfu'] * plan['relative_error']:.0f}", "{}"
    if "days" not in plans[0]:
        return
    yield "days", between("days_range"), "{}"
    yield "  most likely", key("days"), "{}"
    yield "  goodput", key("goodput"), "{:.1%}"
    yield "  expected failures", key("failures"), "{}"
    yield "  best checkpoint interval, s", key("checkpoint_interval_seconds"), "{}"
    yield "rent, $", between("cost_usd_range"), "{}"
    yield "  most likely", key("cost_usd"), "{}"
    yield "  a million tokens", key("usd_per_million_tokens"), "{}"
    for index, each in enumerate(max((plan["owning"] for plan in plans), key=len)):
        yield f"owned for {each['years']} years, never idle, $", owned(index, "cost_usd"), "{}"
        yield "  beats renting if busy over", owned(index, "break_even_utilisation"), "{:.0%}"
    yield "energy, MWh", key("energy_mwh"), "{}"
    yield "  CO2, tonnes", key("co2_tonnes"), "{}"
    yield "a checkpoint, GB", key("checkpoint_gb"), "{}"
    yield "storage for checkpoints, GB/s", key("checkpoint_gb_per_s"), "{}"
    yield "storage for data, MB/s", key("data_mb_per_s"), "{}"


def _layouts(plan: Plan) -> list[list[str]]:
    return [
        [shlex.join(x["overrides"]), f"{x['mfu']:.1%}", f"{x['memory_gib']:.1f}"] for x in plan["layouts"]
    ]


def _notes(plan: Plan) -> list[str]:
    figures = [
        f"{key}={value if isinstance(value, str) else f'{value:g}'}"
        for key, value in plan["assumptions"].items()
        if value is not None
    ]
    dated = f"; the defaults are of {plan['prices_of']}" if "days" in plan else ""
    assumed = [f"Assumed, unless --assume says otherwise{dated}: {' '.join(figures)}"] if figures else []
    return assumed + plan["notes"]


def _cell(value: Any, pattern: str) -> str:
    if value is None:
        return "-"
    return _figure(value) if pattern == "{}" and not isinstance(value, str) else pattern.format(value)


def _figure(value: float) -> str:
    """Three digits, which is already more than an estimate has."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"
