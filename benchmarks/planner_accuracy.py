"""The planner's speeds for published training runs, each at its own layout.

    python benchmarks/planner_accuracy.py FILE.csv          # prints id,tokens per second per chip
    python benchmarks/planner_accuracy.py FILE.csv --fit    # rewrites planner/efficiency.yaml

docs/planning.md lists the columns, and what a blank one is taken for. Where speeds were measured, the errors
go to stderr: with the stored constants, and with constants fitted without the row's own source.
"""

import argparse
import csv
import dataclasses
import math
import re
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.optimize
import yaml

from meshrun.configs import InputError
from meshrun.configs.loading import config_from
from meshrun.configs.mesh import MeshConfig
from meshrun.configs.pipeline import Pipeline
from meshrun.planner.chips import Chip, catalogue, chip_named
from meshrun.planner.cluster import Cluster
from meshrun.planner.efficiency import Efficiency, fitted, generation_of
from meshrun.planner.layouts import Choice, Work
from meshrun.planner.memory import memory_of
from meshrun.planner.speed import Passes, recomputed, timing_of

STORED = Path(__file__).parents[1] / "planner/efficiency.yaml"
CONSTANTS = [
    each.name for each in dataclasses.fields(Efficiency) if each.name not in ("generations", "error")
]
# In logarithms: how far a run strays for reasons of its own, and a constant or a generation from its start.
NOISE, LEEWAY, GENERATION_LEEWAY = 0.05, 0.3, 0.07
AXES = {"data": "dp", "stage": "pp", "fsdp": "fsdp", "expert": "ep", "context": "cp", "tensor": "tp"}


class Run(NamedTuple):
    name: str
    source: str
    work: Work
    choice: Choice
    cluster: Cluster
    again: Passes
    measured: float | None

    def predict(self, efficiency: Efficiency) -> float:
        once = self.choice.mesh.fsdp == 1 or bool(self.choice.pipeline)
        timing = timing_of(self.work, self.choice, self.cluster, efficiency, self.again, once)
        return self.work.tokens / timing.seconds / self.cluster.chips

    def speed_at(self, mfu: float) -> float:
        return mfu * 1e12 * self.cluster.chip.peak_tflops * self.work.tokens / self.work.flops


def read_run(row: dict[str, str]) -> Run:
    def number(column: str, default: int | None = None) -> int:
        if not (row.get(column) or default):
            raise ValueError(f"{column} is blank")
        return round(float(row.get(column) or default or 0))

    def noted(pattern: str, default: int) -> int:
        return (
            int(found[1]) if (found := re.search(pattern, row.get("notes", ""), re.IGNORECASE)) else default
        )

    chip = chip_of(row["accelerator"])
    sizes = {axis: number(column, 1) for axis, column in AXES.items()}
    chips = number("chips", max(math.prod(sizes.values()), 256 if chip.torus else 8))
    if chips % math.prod(sizes.values()):  # Megatron counts its expert shards among the data shards.
        sizes["data"] //= math.gcd(sizes["data"], sizes["expert"])
    sizes["fsdp" if not row.get("fsdp") or sizes["fsdp"] > 1 else "data"] *= max(
        chips // math.prod(sizes.values()), 1
    )
    mesh, length, width = MeshConfig(**sizes), number("seq_len", 4096), number("d_model")
    batch = number("global_batch_seqs", mesh.batch_shards * max(16384 // length, 1) * mesh.stage)

    heads, gated = (
        number("heads", max(width // 128, 1)),
        row.get("gated_mlp", "").lower() in ("1", "1.0", "true"),
    )
    model = {
        "family": "mixtral" if number("experts", 1) > 1 else "llama" if gated else "gpt2",
        **{
            "layers": number("layers"),
            "d_model": width,
            "heads": heads,
            "kv_heads": math.gcd(number("kv_heads", heads), heads),
        },
        **{"head_dim": number("head_dim", width // heads // 2 * 2), "mlp_dim": number("mlp_dim", 4 * width)},
        "vocab_size": number("vocab", 32000),
    }
    if model["family"] == "mixtral":
        model |= {"experts": number("experts"), "experts_per_token": number("experts_per_token", 2)}
    precision = next(iter(re.findall("fp8|int8|fp4|fp16", row.get("precision", "").lower())), "auto")
    keys = {
        "model": model,
        "data": {"seq_len": length, "batch_size": batch},
        "step": {"precision": precision},
    }
    work = Work(config_from(keys), chip)

    rows = max(batch // mesh.batch_shards, 1)
    parts = max(
        rows
        // noted(
            r"microbatch (\d+)", rows if chip.torus else 1 if mesh.stage > 1 else max(16384 // length, 1)
        ),
        1,
    )
    # Other trainers deal out layers that don't divide, and add no filler.
    rounds = noted(r"interleave (\d+)", min(4, max(work.layers // mesh.stage, 1)))
    pipeline = Pipeline(mesh.stage * rounds, mesh.stage, parts, rounds) if mesh.stage > 1 else None
    choice = Choice(mesh, parts, "none", mesh.data > 1 and not chip.torus, pipeline)
    lean = dataclasses.replace(choice, microbatches=rows, remat="dots")
    roomy = pipeline or mesh.data > 1 or memory_of(work, lean).fits(chip)
    words = row.get("remat", "").lower() or ("none" if roomy else "full")
    again = recomputation(work, words, row.get("system", "").lower())
    domains = -(-chips // (chip.pod or chip.node or 8))
    cluster = Cluster(chip, chips, max(domains, mesh.data if chip.torus else 1))
    # A repository or a paper, whichever of its files the figure is from.
    source = re.search(r"[\w-]+/[\w.-]+|arXiv:[\d.]+|$", row.get("source", ""))
    return Run(
        row["id"],
        source[0] or row.get("source", ""),
        work,
        choice,
        cluster,
        again,
        measured_speed(row, work, chip),
    )


def chip_of(name: str) -> Chip:
    """As other trainers use it: with fused attention, and with layouts counted in chips."""
    chip = chip_named(name, catalogue())
    if chip.name == "h100-96gb-500w":  # Its peak is unknown. A clock goes as the cube root of the power.
        full = catalogue()["h100"]
        measured = full.measured_tflops * (chip.watts / full.watts) ** (1 / 3)
        chip = chip.changed(
            {"tflops": full.tflops, "link_gb_per_s": full.link_gb_per_s, "measured_tflops": measured}, name
        )
    blanks = {"node": chip.node or 8, "network_gbit_per_s": chip.network_gbit_per_s or 400}
    return chip.changed(blanks | {"devices": 1, "flash": True}, name)


def recomputation(work: Work, words: str, system: str) -> Passes:
    """What each trainer means by its words."""
    full = recomputed(work, "full")
    if re.search("custom|qkv|offload", words):  # Queries, keys and values are kept.
        return full._replace(projections=0.3, activations=0.75)
    if re.search("full|one saved", words):  # Only a compiler leaves out the last product.
        return full if re.search("maxtext|t5x|pax|jax|levanter|axlearn", system) else full._replace(mlp=1)
    if "selective" in words:  # torchtitan keeps every other product. Megatron repeats attention alone.
        return Passes(0.5, 0.5, 0, 1) if "titan" in system else Passes(0, 0, 1, 0)
    return recomputed(work, "dots" if re.search("minimal|dots", words) else "none")


def measured_speed(row: dict[str, str], work: Work, chip: Chip) -> float | None:
    if row.get("tokens_per_s_per_chip"):
        return float(row["tokens_per_s_per_chip"])
    tflops = float(row.get("tflops_per_chip") or 0) or float(row.get("mfu") or 0) * chip.peak_tflops
    convention = row.get("flops_convention", "")
    halves = 0 if convention.startswith("6N") else 1 if convention.startswith("causal") else 2
    return 1e12 * tflops / (work.flops / work.tokens + (halves - 1) * 6 * work.attention_matmuls) or None


def fit(runs: list[Run]) -> Efficiency:
    start, generations = Efficiency(), sorted({generation_of(run.cluster.chip) for run in runs})
    leeway = np.array([LEEWAY] * len(CONSTANTS) + [GENERATION_LEEWAY] * len(generations))

    def efficiency(steps: np.ndarray) -> Efficiency:
        factors = np.exp(steps * leeway).tolist()
        shared = {
            name: getattr(start, name) * factor for name, factor in zip(CONSTANTS, factors, strict=False)
        }
        return Efficiency(
            **shared, generations=dict(zip(generations, factors[len(CONSTANTS) :], strict=True))
        )

    def residuals(steps: np.ndarray) -> np.ndarray:
        constants = efficiency(steps)
        misses = np.log([run.predict(constants) / run.measured for run in runs]) / NOISE
        # Far misses count as their size, not its square: some runs are simply badly tuned.
        return np.r_[misses / (1 + misses**2) ** 0.25, steps]

    # No share may pass 1.
    highest = [
        -math.log(getattr(start, name)) / LEEWAY if name not in ("passes", "short_sides") else np.inf
        for name in CONSTANTS
    ]
    bounds = (-np.inf, highest + [np.inf] * len(generations))
    return efficiency(
        scipy.optimize.least_squares(residuals, np.zeros(len(leeway)), bounds=bounds, xtol=1e-4).x
    )


def errors_without_own_source(runs: list[Run]) -> tuple[list[float], list[float]]:
    """Of the planner, and of guessing the other sources' median MFU."""
    planner, guess = {}, {}
    for source in {run.source for run in runs}:
        others = [run for run in runs if run.source != source]
        constants, mfu = fit(others), np.median([run.measured / run.speed_at(1) for run in others])
        for n, run in enumerate(runs):
            if run.source == source:
                planner[n], guess[n] = (
                    run.predict(constants) / run.measured - 1,
                    run.speed_at(mfu) / run.measured - 1,
                )
    return [planner[n] for n in range(len(runs))], [guess[n] for n in range(len(runs))]


def report(runs: list[Run]) -> None:
    columns = {"stored constants": [run.predict(fitted()) / run.measured - 1 for run in runs]}
    if len({run.source for run in runs}) > 2:
        columns["source left out"], columns["one constant MFU"] = errors_without_own_source(runs)
    sizes = np.abs(list(columns.values()))
    lines = {run.name: [f"{errors[n]:+.1%}" for errors in columns.values()] for n, run in enumerate(runs)}
    lines["median error"] = [f"{error:.1%}" for error in np.median(sizes, 1)]
    lines["within 20%"] = [f"{share:.0%}" for share in (sizes <= 0.2).mean(1)]
    for name, cells in ({"": list(columns)} | lines).items():
        print(f"{name:30}" + "".join(f"{cell:>18}" for cell in cells), file=sys.stderr)


def store(runs: list[Run]) -> None:
    constants = dataclasses.asdict(fit(runs))
    constants["error"] = float(np.quantile(np.abs(errors_without_own_source(runs)[0]), 0.9))
    rounded = re.sub(
        r"\d\.\d{5,}", lambda found: f"{float(found[0]):.4f}", yaml.safe_dump(constants, sort_keys=False)
    )
    STORED.write_text(
        f"# Fitted to {len(runs)} published runs by benchmarks/planner_accuracy.py --fit.\n{rounded}"
    )
    fitted.cache_clear()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=argparse.FileType(encoding="utf-8-sig"))
    parser.add_argument("--fit", action="store_true")
    args, runs, failed = parser.parse_args(), [], False
    for line, row in enumerate(csv.DictReader(args.file, restval=""), 2):
        try:
            runs.append(run := read_run({key.strip(): value.strip() for key, value in row.items() if key}))
            run.predict(fitted())
        except (InputError, KeyError, ValueError, ArithmeticError) as error:
            print(
                f"{args.file.name}, row {line}: {'no column ' * isinstance(error, KeyError)}{error}",
                file=sys.stderr,
            )
            runs, failed = [each for each in runs if each.name != row.get("id")], True
    measured = [run for run in runs if run.measured]
    if args.fit:
        store(measured)
    csv.writer(sys.stdout, lineterminator="\n").writerows(
        (run.name, f"{run.predict(fitted()):.6g}") for run in runs
    )
    if measured:
        report(measured)
    sys.exit(2 * failed)


if __name__ == "__main__":
    main()
