"""A law with its runs: how far to trust it, and whether they can support it at all."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ...common.errors import InputError
from .law import EXPONENT_BOUNDS, UNKNOWNS, Law, Runs, fit_law, refit_law

FORMAT = 1
SAMPLES = 400
# No run follows the law exactly, and the further out, the less. For each tenfold of FLOPs beyond the runs, so
# many times their scatter is added, which makes the range hold on Chinchilla's (benchmarks/forecast_accuracy.py).
DRIFT = 2

_FEWEST_VALUES, _COMFORTABLE = 3, 9
_ALIKE = 0.05  # In the logarithm. Runs end on whole steps, so equal lengths differ a little.
_SAME_RATIO = math.log(1.3)
_LEAST_NOISE = 1e-3  # Two seeds differ by more, however well a few runs happen to fit.
_OUTLIER, _POOR = 6, 0.03
_FAR_FLOPS, _FAR_RATIO = 100, 4
_WIDE = 0.1
_MOST_NAMED = 5


class Point(NamedTuple):
    name: str
    parameters: float
    tokens: float
    loss: float


class Fit:
    """Raises an InputError if the points cannot support a law. `notes` has every lesser doubt."""

    def __init__(self, points: Sequence[Point], notes: Sequence[str] = ()) -> None:
        self.points = sorted(points, key=lambda each: (each.parameters * each.tokens, *each[1:]))
        self.runs: Runs = np.array([point[1:] for point in self.points], float).reshape(-1, 3).T
        if lack := _lack(self.runs):
            raise InputError(" ".join([lack, *notes]))
        self.law = fit_law(self.runs)
        self.misses = np.log(self.runs[2] / self.law.loss(*self.runs[:2]))
        # The fit passes through as many points as it has unknowns, so those say nothing of the noise.
        telling = np.sort(abs(self.misses))[UNKNOWNS:]
        self._most_noise = _OUTLIER * max(float(np.median(telling)), _LEAST_NOISE)
        self._noise = np.clip(telling, _LEAST_NOISE, self._most_noise)
        self.scatter = float(np.sqrt(np.mean(telling.clip(max=self._most_noise) ** 2)))
        if sum(self._falls().values()) < 3 * max(self.scatter, _LEAST_NOISE):
            raise InputError(
                f"The losses show no trend: they do not fall with parameters or tokens by more than they scatter "
                f"({self.scatter:.1%}). Check the losses, or add runs that are further apart."
            )
        self._ratios = np.log(self.runs[1] / self.runs[0])
        # If the tokens follow from the size, as at one ratio or one FLOP budget, nothing tells the two apart.
        self._line = np.polyfit(*np.log(self.runs[:2]), deg=1)
        self._on_a_line = np.ptp(self._off_the_line(*self.runs[:2])) < _SAME_RATIO
        self.notes = [*notes, *self._doubts()]

    def forecast(self, parameters: float, tokens: float) -> dict[str, Any]:
        """As `meshrun forecast --json` prints it."""
        if self._on_a_line and abs(off := self._off_the_line(parameters, tokens)) > _SAME_RATIO:
            raise InputError(
                f"{self._the_line()}, so the fit cannot tell what {tokens / parameters:.3g} would give. "
                f"Ask for {tokens / math.exp(off):.3g} tokens, or add runs of a half and twice their length."
            )
        low, high = self.loss_range(parameters, tokens)
        loss = self.law.loss(parameters, tokens)
        return {
            "loss": loss,
            "loss_range": [low, high],
            "law": self.law._asdict(),
            "parameters": parameters,
            "tokens": tokens,
            "scatter": self.scatter,
            "holdout_error": self.holdout_error,
            "runs": [point._asdict() for point in self.points],
            "notes": [*self.notes, *self._doubts_at(parameters, tokens, math.log(high / low) / 2)],
            "format": FORMAT,
        }

    def loss_range(self, parameters: float, tokens: float) -> tuple[float, float]:
        """Where such a run's loss lies nine times in ten, with its own noise."""
        laws, noise, drift = self._bootstrap
        decades = max(math.log10(self._flops_beyond(parameters, tokens)), 0)
        losses = laws.loss(parameters, tokens) * np.exp(noise + DRIFT * decades * drift)
        (low, high), loss = np.quantile(losses, [0.05, 0.95]), self.law.loss(parameters, tokens)
        return float(min(low, loss)), float(max(high, loss))

    def require_tradeoff(self) -> None:
        """Choosing between parameters and tokens needs the worth of each."""
        if self._on_a_line:
            raise InputError(
                f"{self._the_line()}, so the fit cannot weigh one against the other. "
                "Add runs of a half and twice their length."
            )
        if idle := self._idle():
            raise InputError(
                f"The runs' loss does not fall with {idle}, so the fit cannot weigh parameters against tokens. "
                "Add runs that are further apart."
            )

    @cached_property
    def holdout_error(self) -> float | None:
        """By what share a fit to the others overestimates the largest run's loss."""
        if _lack(others := self.runs[:, :-1]):
            return None
        parameters, tokens, loss = self.runs[:, -1]
        return float(fit_law(others).loss(parameters, tokens) / loss - 1)

    @cached_property
    def _bootstrap(self) -> tuple[Law, Float[np.ndarray, " fits"], Float[np.ndarray, " fits"]]:
        """Laws fitted to resampled residuals, and for each a new run's noise and drift.

        Runs get random weights too. Drawn with replacement, a few would often be too few for a fit.
        """
        rng, known, runs = np.random.default_rng(0), len(self._noise), len(self.points)
        # As for Student's t: a few residuals leave the noise's own size in doubt.
        doubt = np.sqrt(known / rng.chisquare(known, (SAMPLES, 1))).clip(max=30)
        noise = doubt * rng.choice(np.append(self._noise, -self._noise), (SAMPLES, runs + 1))
        laws = refit_law(self.law, self.runs, noise[:, 1:], rng.exponential(size=(SAMPLES, runs)))
        return laws, noise[:, 0], doubt[:, 0] * rng.normal(0, self.scatter, SAMPLES)

    def _falls(self) -> dict[str, float]:
        """The share of the loss that each takes off, over the span of the runs."""
        (parameters, tokens, losses), law = self.runs, self.law
        terms = {"parameters": law.A / parameters**law.alpha, "tokens": law.B / tokens**law.beta}
        return {name: float(np.ptp(term) / np.median(losses)) for name, term in terms.items()}

    def _idle(self) -> str | None:
        return next(
            (name for name, fall in self._falls().items() if fall < max(self.scatter, _LEAST_NOISE)), None
        )

    def _doubts(self) -> Iterator[str]:
        law, (lowest, highest) = self.law, EXPONENT_BOUNDS
        if len(self.points) < _COMFORTABLE:
            yield f"{len(self.points)} runs are few for {UNKNOWNS} constants. Use {_COMFORTABLE} or more."
        if self._on_a_line:
            yield f"{self._the_line()}, so the law holds along that line alone, and its constants mean little."
        elif idle := self._idle():
            yield f"The loss does not fall with {idle} by more than it scatters, so the law knows little of those."
        elif bounded := [key for key in ("alpha", "beta") if not lowest < getattr(law, key) < highest]:
            yield (
                f"{' and '.join(f'{key} ended at its bound of {getattr(law, key):g}' for key in bounded)}, so the "
                "runs follow no such law. Check that the rate suits each, and leave out the shortest."
            )
        if 0.01 * self.runs[2].min() > law.E:
            yield "The runs show no floor yet (E is 0), so far beyond them the law is too hopeful."
        if self.scatter > _POOR:
            yield (
                f"The runs scatter by {self.scatter:.1%} around the law. Check that they share one recipe, and "
                "leave out those of a few hundred steps."
            )
        if outliers := [
            f"{point.name} ({math.expm1(miss):+.1%})"
            for point, miss in zip(self.points, self.misses, strict=True)
            if abs(miss) > max(self._most_noise, _POOR)
        ]:
            yield f"Far from the law, and so of little weight in the fit: {listed(outliers)}."

    def _doubts_at(self, parameters: float, tokens: float, spread: float) -> Iterator[str]:
        if (times := self._flops_beyond(parameters, tokens)) > _FAR_FLOPS:
            yield (
                f"That is a far extrapolation: {times:,.0f} times the largest run's FLOPs. "
                "Add a larger run before you rely on it."
            )
        if self._ratio_beyond(parameters, tokens) > math.log(_FAR_RATIO):
            fewest, most = np.exp([self._ratios.min(), self._ratios.max()])
            yield (
                f"That is a far extrapolation: {tokens / parameters:.3g} tokens a parameter, where the runs have "
                f"{fewest:.3g} to {most:.3g}."
            )
        if abs(error := self.holdout_error or 0) > _POOR:
            yield f"The other runs miss the largest one's loss by {error:+.1%}. Expect no better beyond it."
        if spread > _WIDE:
            yield "The range is wide, so the runs say little of this one. Add more, and larger ones."

    def _flops_beyond(self, parameters: float, tokens: float) -> float:
        return parameters * tokens / self.runs[:2, -1].prod()

    def _ratio_beyond(self, parameters: float, tokens: float) -> float:
        ratio = math.log(tokens / parameters)
        return max(self._ratios.min() - ratio, ratio - self._ratios.max())

    def _off_the_line(self, parameters: Any, tokens: Any) -> Any:
        return np.log(tokens) - np.polyval(self._line, np.log(parameters))

    def _the_line(self) -> str:
        if np.ptp(self._ratios) < _SAME_RATIO:
            return f"All runs have about {math.exp(self._ratios.mean()):.3g} tokens a parameter"
        return f"The runs' tokens a parameter follow from their size, as parameters^{self._line[0] - 1:.2g}"


def summary(forecast: dict[str, Any]) -> list[str]:
    (low, high), error = forecast["loss_range"], forecast["holdout_error"]
    check = "" if error is None else f" Without the largest, it misses that one by {error:+.2%}."
    return [
        f"{forecast['parameters']:,.0f} parameters on {forecast['tokens']:,.0f} tokens: a loss of "
        f"{forecast['loss']:.4f}, and nine times in ten {low:.4f} to {high:.4f}.",
        str(Law(**forecast["law"])),
        f"It fits {len(forecast['runs']):,} runs with a scatter of {forecast['scatter']:.2%}.{check}",
    ]


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _lack(runs: Runs) -> str | None:
    if (distinct := len({*zip(*runs[:2], strict=True)})) <= UNKNOWNS:
        return (
            f"Too few runs to fit: the law has {UNKNOWNS} constants, so it needs {UNKNOWNS + 1} runs that differ in "
            f"parameters or tokens, and has {distinct}. Add some: `meshrun sweep` lays out a ladder."
        )
    for name, values in zip(("model size", "number of tokens"), runs[:2], strict=True):
        # Values in a chain, each near the next, still differ from end to end.
        count, last = 0, -math.inf
        for value in np.sort(np.log(values)):
            count, last = (count + 1, value) if value - last > _ALIKE else (count, last)
        if count < _FEWEST_VALUES:
            return (
                f"The runs have only {'one' if count == 1 else 'two values of the'} {name}, and fitting its exponent "
                f"needs {_FEWEST_VALUES}. Add runs with another {name}."
            )
    return None
