"""Runs the checks in order, and puts what they found into words."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

import jax

from ...configs import RunConfig
from ...runtime import devices, hosts
from ...runtime.devices import Device
from . import links, software, storage
from .links import Link
from .software import Process
from .storage import Storage

_MOST_LINES = 20


@dataclass
class Report:
    """The same on every process."""

    processes: list[Process]
    devices: list[Device] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    storage: list[Storage] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        machines = len({process.host for process in self.processes})
        kinds = ", ".join(sorted({device.kind for device in self.devices}))
        within, between = ([x.gb_per_s for x in self.links if x.span == s] for s in ("within", "between"))
        rows = {
            "job": f"{len(self.processes)} process(es) on {machines} host(s)",
            "software": ", ".join(map(" ".join, sorted(self.processes[0].versions.items()))),
            "devices": kinds and f"{len(self.devices)} x {kinds}",
            "matmul": _range((d.tflops for d in self.devices), "TFLOP/s")
            + _range((d.peak_tflops for d in self.devices), "at peak", before="; "),
            "memory": _range((d.memory_gb_per_s for d in self.devices), "GB/s")
            + _range((d.peak_memory_gb_per_s for d in self.devices), "at peak", before="; "),
            "all-reduce in a host": _range(within, "GB/s"),
            "all-reduce between hosts": _range(between, "GB/s"),
            "run.dir, writing": _range((s.write_mb_per_s for s in self.storage), "MB/s"),
            "run.dir, reading": _range((s.read_mb_per_s for s in self.storage), "MB/s"),
            "data, reading": _range((s.data_mb_per_s for s in self.storage), "MB/s"),
        }
        lines = [f"{name:26}{value}" for name, value in rows.items() if value]
        for label, findings in (("Warning", self.warnings), ("Problem", self.problems)):
            lines += [f"{label}: {finding}" for finding in findings[:_MOST_LINES]]
            if len(findings) > _MOST_LINES:
                lines.append(f"... and {len(findings) - _MOST_LINES} more, which --json lists.")
        return "\n".join([*lines, f"Found {len(self.problems)} problem(s)." if self.problems else "Healthy."])


def examine(config: RunConfig) -> Report:
    """Every process of the job calls this, once it has joined."""
    report = Report(software.survey())
    report.problems += software.mismatches(report.processes)
    report.storage = storage.survey(config)
    report.warnings += storage.warnings(config)
    # Hosts with unlike JAXes or plug-ins would hang as they pool their devices.
    if not any(problem.startswith(("jax", "libtpu")) for problem in report.problems):
        _examine_devices(report)
    report.problems += [error for figures in report.storage for error in figures.errors]
    report.problems = list(dict.fromkeys(report.problems))  # The processes of a host say the same.
    return report


def _examine_devices(report: Report) -> None:
    try:
        platform = jax.default_backend()
        problems = list(software.idle_accelerator(platform))
    except RuntimeError as error:
        platform, problems = "", [f"JAX cannot start on {report.processes[hosts.number()]}: {error}"]
    if problems := [problem for theirs in hosts.gather(problems) for problem in theirs]:
        report.problems += problems
        return
    report.devices = devices.survey()
    report.problems += devices.faults(report.devices)
    grouped = links.devices_by_host()
    if problems := list(links.missing_devices(grouped)):
        report.problems += problems
        return
    report.links = links.survey(grouped)
    report.problems += links.faults(report.links, platform)
    report.warnings += links.warnings(report.links)


def _range(figures: Iterable[float | None], unit: str, before: str = "") -> str:
    if not (known := [figure for figure in figures if figure is not None]):
        return ""
    spread = f" ({min(known):.4g} to {max(known):.4g})" if min(known) < max(known) else ""
    return f"{before}{statistics.median(known):.4g} {unit}{spread}"
