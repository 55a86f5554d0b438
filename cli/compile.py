import argparse
import json
import os
from collections import defaultdict
from typing import Any

from ..configs.mesh import MeshConfig
from ..planner.slices import parse_tpus
from .arguments import Commands, add_command, add_config, at_least, config_of


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "compile", run)
    add_config(parser)
    parser.add_argument("--on", required=True, metavar="CHIP:COUNT", help="chips in all, such as v5p:512")
    parser.add_argument(
        "--slices", type=at_least(1), metavar="N", help="by default, as few as hold the chips"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every collective")


def run(args: argparse.Namespace) -> None:
    """Compile the training step for TPUs, without any, and print its memory and collectives."""
    config, cluster = config_of(args).sized(), parse_tpus(args.on, args.slices)
    config.mesh_on(cluster.chips * cluster.chip.devices)
    os.environ["JAX_PLATFORMS"] = "cpu"  # Whatever accelerator is here may be busy training.
    from ..trainer.ahead import compile_report

    report = compile_report(config, cluster)
    if args.json:
        print(json.dumps(report))
        return
    print(f"{cluster}, mesh={MeshConfig(**report['mesh'])}, compiled in {report['compile_seconds']:.0f} s")
    _print_report(report)


def _print_report(report: dict[str, Any]) -> None:
    peak, verdict = report["peak_gib"] or "over", "fits" if report["fits"] else "DOES NOT FIT"
    state = ", ".join(f"{name} {size:.2f}" for name, size in report["state_gib"].items())
    print(f"Peak memory for each chip: {peak} of {report['capacity_gib']} GiB, {verdict} ({state})")
    if report["host_gib"]:
        print(f"Host memory for each chip: {report['host_gib']} GiB")
    for note in report["notes"]:
        print(note)
    sizes = defaultdict(list)
    for each in report["collectives"]:
        sizes[each["kind"], ", ".join(each["axes"])] += [each["bytes"] / 2**20] * each["count"]
    if sizes:
        print(f"\n{'collective':20}{'over':32}{'count':>6}{'largest MiB':>13}{'all MiB':>11}")
        for (kind, axes), each in sizes.items():
            print(f"{kind:20}{axes:32}{len(each):6}{max(each):13,.2f}{sum(each):11,.2f}")
        print("Sizes are of one device's results. A collective in a loop over layers is counted once.")
