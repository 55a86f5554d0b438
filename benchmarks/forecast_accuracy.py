"""How near `meshrun forecast` comes, and how often its range holds.

python benchmarks/forecast_accuracy.py [FILE.csv] [--trials N]

On made-up ladders with a known law and noise; and, given a file of real runs, from its small ones to its large ones.
"""

import argparse
from collections.abc import Iterable, Iterator

import numpy as np

from meshrun.common.errors import InputError
from meshrun.common.paths import as_path
from meshrun.common.tables import Table
from meshrun.planner.scaling.files import read_points
from meshrun.planner.scaling.fit import Fit, Point
from meshrun.planner.scaling.law import Law

type Trial = tuple[list[Point], list[Point]]
"""The runs to fit, and those to predict."""

LAW = Law(E=1.0, A=44.0, B=173.0, alpha=0.35, beta=0.4)
SMALL, LARGE = 1e20, 3e20


def ladders(sizes: int, ratios: list[int], noise: float, trials: int) -> Iterator[Trial]:
    """From 50k to 1M parameters, and a run of ten times the largest one's FLOPs."""
    rng = np.random.default_rng(0)
    shapes = [(size, size * ratio) for size in np.geomspace(5e4, 1e6, sizes) for ratio in ratios]
    shapes.append(tuple(np.sqrt(10) * np.array(shapes[-1])))
    for _ in range(trials):
        points = [Point("", *shape, LAW.loss(*shape) * np.exp(rng.normal(0, noise))) for shape in shapes]
        yield points[:-1], points[-1:]


def samples(points: list[Point], count: int | None, trials: int) -> Iterator[Trial]:
    rng = np.random.default_rng(0)
    small = [each for each in points if 6 * each.parameters * each.tokens < SMALL]
    large = [each for each in points if 6 * each.parameters * each.tokens > LARGE]
    for _ in range(trials if count else 1):
        yield [small[n] for n in rng.permutation(len(small))[:count]], large


def score(trials: Iterable[Trial]) -> list[str]:
    errors, widths, held, refused = [], [], [], 0
    for known, unknown in trials:
        try:
            fit = Fit(known)
        except InputError:
            refused += 1
            continue
        for _, parameters, tokens, loss in unknown:
            low, high = fit.loss_range(parameters, tokens)
            errors.append(abs(fit.law.loss(parameters, tokens) / loss - 1))
            widths.append((high - low) / 2 / loss)
            held.append(low <= loss <= high)
    figures = (*np.quantile(errors, [0.5, 0.9]), np.median(widths))
    return [*(f"{figure:.1%}" for figure in figures), f"{np.mean(held):.0%}", str(refused)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?")
    parser.add_argument("--trials", type=int, default=100)
    args = parser.parse_args()
    cases = {
        f"{sizes * len(ratios)} made-up runs, {noise:.1%} noise": ladders(sizes, ratios, noise, args.trials)
        for sizes, ratios, noise in [(3, [5, 20], 0.005), (4, [5, 10, 20], 0.005), (5, [5, 10, 20], 0.01)]
    }
    if args.file:
        points, _ = read_points(as_path(args.file))
        print(Fit(points).law)
        cases |= {f"{n or 'all'} small runs of the file": samples(points, n, args.trials) for n in (12, None)}
    header = ["fitted to", "median error", "nine in ten under", "half the range", "range holds", "refused"]
    print(Table(header, [[name, *score(trials)] for name, trials in cases.items()]))


if __name__ == "__main__":
    main()
