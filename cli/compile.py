import argparse
import json
import os
from collections import defaultdict
from typing import Any

from ..configs.mesh import MeshConfig
from ..planner.cluster import compilable
from .arguments import Commands, add_command, add_config, at_least, config_of


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "compile", run)
    add_config(parser)
    parser.add_argument(
        "--on", required=True, metavar="CHIP:COUNT", help="chips in all, such as v5p:512 or h100:64"
    )
    parser.add_argument(
        "--slices", type=at_least(1), metavar="N", help="of TPUs; by default, as few as hold the chips"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every collective")


def run(args: argparse.Namespace) -> None:
    """Compile the training step for TPUs or GPUs, without any, and print its memory, FLOPs and collectives."""
    config, cluster = config_of(args).sized(), compilable(args.on, args.slices)
    config.mesh_on(cluster.chips * cluster.chip.devices)
    os.environ["JAX_PLATFORMS"] = "cpu"  # Whatever accelerator is here may be busy training.
    from ..diagnostics.aot import compile_report

    report = compile_report(config, cluster)
    if args.json:
        print(json.dumps(report))
        return
    print(f"{cluster}, mesh={MeshConfig(**report['mesh'])}, compiled in {report['compile_seconds']:.0f} s")
    _print_report(report)
    _print_collectives(report["collectives"])


def _print_report(report: dict[str, Any]) -> None:
    peak, verdict = report["peak_gib"] or "over", "fits" if report["fits"] else "DOES NOT FIT"
    state = ", ".join(f"{name} {size:.2f}" for name, size in report["state_gib"].items())
    print(f"Peak memory for each chip: {peak} of {report['capacity_gib']} GiB, {verdict} ({state})")
    if report["save_peak_gib"]:
        print(f"While saving or restoring: {report['save_peak_gib']} GiB")
    if report["host_gib"]:
        print(f"Host memory for each chip: {report['host_gib']} GiB")
    if report["flops_ratio"]:
        print(f"The matmuls do {report['flops_ratio']:.2f} times the model's own FLOPs.")
    for note in report["notes"]:
        print(note)


def _print_collectives(collectives: list[dict[str, Any]]) -> None:
    groups = defaultdict(list)
    for each in collectives:
        if each["per_step"]:
            groups[each["kind"], ", ".join(each["axes"])].append(each)
    if not groups:
        return
    print(f"\n{'collective':20}{'over':28}{'calls':>7}{'largest MiB':>13}{'all MiB':>13}{'overlapped':>12}")
    for (kind, axes), group in groups.items():
        calls, largest = sum(each["per_step"] for each in group), max(each["bytes"] for each in group)
        total, hidden = (
            sum(each["bytes"] * each[key] for each in group) for key in ("per_step", "overlapped")
        )
        print(
            f"{kind:20}{axes:28}{calls:7,.0f}{largest / 2**20:13,.2f}{total / 2**20:13,.2f}{hidden / total:12.0%}"
        )
    print("Sizes are of one device's results, over a whole step.")
