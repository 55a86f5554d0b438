"""A plan, as `meshrun plan --json` prints it."""

import math
from dataclasses import dataclass
from typing import Any

from ..common.errors import InputError
from ..common.plugins import is_plugin_name
from ..configs import RunConfig
from ..configs.mesh import AutoMesh
from .chips import MOST_CHIPS, Chip
from .cluster import Cluster, usual_clusters
from .efficiency import fitted, generation_of
from .layouts import Work
from .memory import GIB, capacity
from .search import Estimate, as_configured, best_layouts, does_not_fit, fewest_chips, meshes
from .totals import DAY, tokens_within, totals_of

type Plan = dict[str, Any]

_SHOWN = 5
_FEW_TOKENS, _POOR_MFU = 1024, 0.3
_ASSUMED = ("network_gbit_per_s", "fabric", "topology", "oversubscription")
_ASSUMED_FOR_TOTALS = (
    *("usd_per_hour", "purchase_usd", "upkeep", "watts", "power_overhead", "usd_per_kwh", "kg_co2_per_kwh"),
    *("hours_between_failures", "restart_seconds", "storage_mb_per_s"),
)
_UNLOCKS = {"usd_per_hour": "cost", "watts": "energy", "purchase_usd": "the cost of owning"}
PRICES_OF = 2025


@dataclass(frozen=True)
class Question:
    config: RunConfig
    tokens: float | None = None
    keep_layout: bool = False

    def plan_on(self, cluster: Cluster) -> Plan:
        work, batch = self.work_on(cluster), self.config.data.batch_size
        if not (estimates := self._estimates(work, cluster)):
            raise does_not_fit(work, cluster)
        plan = self._describe(work, cluster, estimates)
        if (larger := work.config.data.batch_size) != batch:
            plan["notes"].append(
                f"No useful mesh of {cluster} divides data.batch_size={batch}, so this plan is for {larger}. "
                "That changes what the model learns."
            )
        if (each := work.tokens / cluster.devices) < _FEW_TOKENS and plan["mfu"] < _POOR_MFU:
            plan["notes"].append(
                f"A device has only {each:,.0f} tokens in a step. Try a larger data.batch_size."
            )
        return plan

    def smallest(self, chip: Chip, deadline: float, budget: float, most: int = MOST_CHIPS) -> Plan:
        """The plan on the fewest chips that meets both. The deadline is in seconds."""
        assert self.tokens is not None
        work, plans = Work(self.config, chip), []
        if budget < math.inf:
            chip.need("usd_per_hour")
        at_peak = work.flops / work.config.data.tokens_per_step * self.tokens / (1e12 * chip.pace)
        fewest = max(
            fewest_chips(work, chip), at_peak / max(chip.peak_tflops, *chip.tflops.values()) / deadline
        )
        for cluster in usual_clusters(chip, min(fewest, most / 2), most):
            if estimates := self._fitting(work, cluster):
                plans.append(plan := self._describe(work, cluster, estimates))
                if plan["days"] * DAY <= deadline and (plan["cost_usd"] or 0) <= budget:
                    return plan
        raise InputError(_shortfall(chip, plans, deadline, most))

    def work_on(self, cluster: Cluster) -> Work:
        """With a larger batch, if no mesh divides the config's."""
        work = Work(self.config, cluster.chip)
        if self.keep_layout or any(meshes(work, cluster)):
            return work
        return Work(self.config.with_keys("data", batch_size=_batch_for(work, cluster)), cluster.chip)

    def tokens_within(self, work: Work, cluster: Cluster, seconds: float) -> int:
        """0 if it does not fit."""
        estimates = self._fitting(work, cluster)
        return tokens_within(work, cluster, estimates[0], seconds) if estimates else 0

    def _fitting(self, work: Work, cluster: Cluster) -> list[Estimate]:
        mine = not self.keep_layout or self.config.works_on(1, cluster.devices)
        estimates = self._estimates(work, cluster) if mine else []
        return estimates if estimates and estimates[0].memory.fits(cluster.chip) else []

    def _estimates(self, work: Work, cluster: Cluster) -> list[Estimate]:
        """The plan is of the first. With `mesh: auto` that is the one which `train` would run."""
        if self.keep_layout:
            return [as_configured(work, cluster)]
        own = (
            best_layouts(work, cluster, self.config.step)[:1]
            if isinstance(self.config.mesh, AutoMesh)
            else []
        )
        others = (each for each in best_layouts(work, cluster) if each not in own)
        return [*own, *others][:_SHOWN]

    def _describe(self, work: Work, cluster: Cluster, estimates: list[Estimate]) -> Plan:
        chip, efficiency, (_, memory, timing) = cluster.chip, fitted(), estimates[0]
        layouts = [self._layout(work, cluster, each) for each in estimates]
        plan = {"on": str(cluster), "chips": cluster.chips, "parameters": work.parameters} | layouts[0]
        plan |= {
            "capacity_gib": capacity(chip) * chip.devices / GIB,
            "memory_parts_gib": {name: size * chip.devices / GIB for name, size in memory._asdict().items()},
            "step_parts_seconds": timing._asdict(),
            "bound_by": timing.bound_by,
            "relative_error": efficiency.error,
            "step_seconds_range": _range(timing.seconds, efficiency.error),
            "tokens_per_s": plan["tokens_per_s_per_chip"] * cluster.chips,
            "layouts": layouts,
        }
        plan |= totals_of(work, cluster, estimates[0], self.tokens) if self.tokens else {}
        for key in ("days", "cost_usd") if self.tokens else ():
            plan[f"{key}_range"] = plan[key] and _range(plan[key], efficiency.error)
        assumed = [*(_ASSUMED if cluster.domains > 1 else ()), *(_ASSUMED_FOR_TOTALS if self.tokens else ())]
        notes = self._notes(work, chip)
        if base := work.model.base:
            notes.append(
                f"{work.model.family} is counted as a {base}. `meshrun compile` sees what it changes."
            )
        if is_plugin_name(name := work.config.optimizer.name):
            notes.append(f"The state of {name} is counted as AdamW's. `meshrun compile` sees its real size.")
        if (data := work.config.data).largest_batch != data.common_batch:
            notes.append(
                f"Memory and speed are those of the largest batch, {data.largest_batch:,} rows. "
                "Days and cost count each step at its own size."
            )
        notes += _task_notes(work)
        saved = 1 - min(each.timing.seconds for each in estimates) / timing.seconds
        if saved >= 0.01 and any(each.rank < estimates[0].rank for each in estimates):
            notes.append(
                "These figures are for what `mesh: auto` runs, which keeps the config's remat and microbatches. "
                f"The fastest layout takes {saved:.0%} less time: paste its overrides."
            )
        return plan | {
            "assumptions": {key: getattr(chip, key) for key in assumed},
            "prices_of": PRICES_OF,
            "notes": notes,
        }

    def _layout(self, work: Work, cluster: Cluster, estimate: Estimate) -> Plan:
        (choice, memory, timing), chip, data = estimate, cluster.chip, work.config.data
        return {
            "fits": memory.fits(chip),
            "mesh": dict(choice.mesh),
            "overrides": choice.overrides()
            + ([f"data.batch_size={data.batch_size}"] if data != self.config.data else []),
            "memory_gib": sum(memory) * chip.devices / GIB,
            "step_seconds": timing.seconds,
            "tokens_per_s_per_chip": data.tokens_per_step / timing.seconds / cluster.chips,
            "mfu": work.flops / timing.seconds / cluster.chips / (1e12 * chip.peak_tflops),
        }

    def _notes(self, work: Work, chip: Chip) -> list[str]:
        notes = [] if chip.jax else [f"JAX has no back end for {chip.name}, so meshrun cannot run on it."]
        if chip.pace == 1:
            notes.append(
                "Speeds are fitted to other trainers' published runs, not to meshrun's own. Nine in ten of those "
                "lie within the ranges. Before you commit money, --calibrate with a pilot run."
            )
        if generation_of(chip) not in fitted().generations and chip.pace == 1:
            notes.append(
                f"No published run on {chip.name} was fitted, so the error may be larger. Try --calibrate."
            )
        if work.precision not in ("f32", *chip.tflops):
            notes.append(f"{chip.name} has no {work.precision} rate, so that is taken to be emulated.")
        if (run := self.config.run).epochs and not self.tokens:
            notes.append(f"No data is opened to count {run.length}. For days and cost, give --tokens.")
        missing = {key: what for key, what in _UNLOCKS.items() if self.tokens and getattr(chip, key) is None}
        return notes + [
            f"For {what} on {chip.name}, give --assume {key}=NUMBER." for key, what in missing.items()
        ]


def _task_notes(work: Work) -> list[str]:
    task, notes = work.config.task, []
    if task.teacher and not work.teacher:
        notes.append(
            f"The teacher, {task.teacher}, is of your own class and is not counted. Use `meshrun compile`."
        )
    if task.on_policy:
        notes.append(
            f"Sampling is counted at the memory's full bandwidth, with {work.config.completion_tokens:,} tokens in "
            "every completion, and no run of it was fitted. MFU has its time but not its FLOPs."
            + (" The time of the rewards is not counted." if task.rewards else "")
        )
    return notes


def _range(time: float, error: float) -> list[float]:
    """Of a time, or what it costs, where the speed is known to so much."""
    return [time * (1 - error), time * (1 + error)]


def _batch_for(work: Work, cluster: Cluster) -> int | dict[int, int]:
    """The least above the config's that leaves only `tensor` to share a row."""
    shards = cluster.devices // math.gcd(cluster.devices, work.model.heads, 8)
    sizes = {at: math.ceil(size / shards) * shards for at, size in work.config.data.batch_schedule.items()}
    return sizes if len({*sizes.values()}) > 1 else sizes[0]


def _shortfall(chip: Chip, plans: list[Plan], deadline: float, most: int) -> str:
    if not plans:
        return (
            f"The run fits no cluster of up to {most:,} {chip.name}. Allow more, or plan on one to see why."
        )
    if in_time := [plan for plan in plans if plan["days"] * DAY <= deadline]:
        best = min(in_time, key=lambda plan: plan["cost_usd"])
        return (
            f"The cheapest is {best['on']}, at ${best['cost_usd']:,.0f}. Raise --budget, or lower --tokens."
        )
    best = min(plans, key=lambda plan: plan["days"])
    return (
        f"The quickest is {best['on']}, in {best['days']:,.1f} days. Move --deadline, or raise data.batch_size so "
        "that more chips can share a step."
    )
