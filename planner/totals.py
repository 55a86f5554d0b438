"""A whole run: days, money, energy, storage and failures. A figure is None where one that it needs is unknown."""

import math
from typing import Any

from ..configs.data import Stretch
from .chips import Chip
from .cluster import Cluster
from .efficiency import fitted
from .layouts import Work
from .memory import average_bytes, optimizer_bytes
from .search import Estimate
from .speed import timing_of

# Small jobs end for reasons other than their chips: preemption, a closed laptop.
_LONGEST = 24 * 3600
DAY, _HOURS_A_YEAR, _OWNED_YEARS = 86_400, 8_760, (3, 4, 5)


def totals_of(work: Work, cluster: Cluster, estimate: Estimate, tokens: float) -> dict[str, Any]:
    chip, chips, step_seconds = cluster.chip, cluster.chips, estimate.timing.seconds
    checkpoint = 4 * work.trained + optimizer_bytes(work) + average_bytes(work)
    blocked, writing = (
        checkpoint / chips / rate for rate in (1e9 * chip.host_gb_per_s, 1e6 * chip.storage_mb_per_s)
    )
    between_failures = chip.hours_between_failures * 3600 / chips
    interval = max(best_interval(blocked, between_failures), writing, step_seconds)
    # A failure takes half an interval on average, the save that was being written, and the restart.
    lost = (interval / 2 + writing + chip.restart_seconds) / between_failures
    goodput = 1 / ((1 + blocked / interval) * (1 + lost))

    stretches = work.config.data.stretches(0, work.config.data.steps_for(math.ceil(tokens)))
    seconds = sum((x.stop - x.start) * _step_seconds(work, cluster, estimate, x) for x in stretches) / goodput
    chip_hours = chips * seconds / 3600
    cost = None if chip.usd_per_hour is None else chip_hours * chip.usd_per_hour
    energy = chip.watts and chip_hours * chip.watts * chip.power_overhead / 1e6
    return {
        "tokens": tokens,
        "days": seconds / DAY,
        "chip_hours": chip_hours,
        "cost_usd": cost,
        "usd_per_million_tokens": cost and cost / tokens * 1e6,
        "energy_mwh": energy,
        "co2_tonnes": energy and energy * chip.kg_co2_per_kwh,
        "failures": seconds / between_failures,
        "checkpoint_interval_seconds": interval,
        "goodput": goodput,
        "checkpoint_gb": checkpoint / 1e9,
        "checkpoint_gb_per_s": checkpoint / interval / 1e9,
        "data_mb_per_s": _stored_bytes(work) / step_seconds / 1e6,
        "owning": [
            _owning(chip, years, chip_hours) for years in _OWNED_YEARS if chip.purchase_usd and chip.watts
        ],
    }


def tokens_within(work: Work, cluster: Cluster, estimate: Estimate, seconds: float) -> int:
    """Of the whole steps that so much wall time allows."""
    seconds, tokens = seconds * totals_of(work, cluster, estimate, 1)["goodput"], 0
    for stretch in work.config.data.stretches():
        each, length = _step_seconds(work, cluster, estimate, stretch), stretch.stop - stretch.start
        steps = int(min(seconds / each, length))
        seconds, tokens = seconds - steps * each, tokens + steps * stretch.tokens_per_step
        if steps < length:
            break
    return tokens


def _step_seconds(work: Work, cluster: Cluster, estimate: Estimate, stretch: Stretch) -> float:
    """The estimate is for a schedule's largest batch, and its layout serves the others too."""
    if stretch.tokens_per_step == work.config.data.tokens_per_step:
        return estimate.timing.seconds
    config = work.config.with_keys("data", batch_size=stretch.batch_size, seq_len=stretch.seq_len)
    return timing_of(Work(config, work.chip), estimate.choice, cluster, fitted()).seconds


def _stored_bytes(work: Work) -> float:
    """Of a batch."""
    model: Any = work.model
    if model.fixed_length:
        return work.config.data.largest_batch * model.image_size**2 * model.channels
    return work.tokens * (2 if model.vocab <= 2**16 and work.config.task.name in ("pretrain", "mlm") else 4)


def _owning(chip: Chip, years: int, chip_hours: float) -> dict[str, Any]:
    """Idle chips are taken to draw no power, and old ones to be worth nothing."""
    standing = chip.need("purchase_usd") * (1 / years + chip.upkeep) / _HOURS_A_YEAR
    running = chip.need("watts") / 1000 * chip.power_overhead * chip.usd_per_kwh
    saving = (chip.usd_per_hour or 0) - running
    return {
        "years": years,
        "usd_per_hour": standing + running,
        "cost_usd": (standing + running) * chip_hours,
        "break_even_utilisation": standing / saving if saving > 0 else None,
    }


def seconds_between_failures(chips: int, restarts: int = 0, seconds: float = 0) -> float:
    """What the number of chips suggests, or the run's own record where that is worse."""
    expected = min(Chip.model_fields["hours_between_failures"].default * 3600 / chips, _LONGEST)
    return min(expected, seconds / restarts) if restarts else expected


def best_interval(save_seconds: float, between_failures: float) -> float:
    """Young's formula (1974): saving then costs as much time as failures do."""
    return math.sqrt(2 * save_seconds * between_failures)
