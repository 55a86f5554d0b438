"""Chinchilla's law (arXiv:2203.15556), fitted as there: with a Huber loss on the logarithms, from many starts.

A bootstrap needs hundreds of fits, so they are solved together, as one array.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

HUBER = 1e-3
EXPONENT_BOUNDS = (0.02, 2.0)
UNKNOWNS = 5

type Runs = Float[np.ndarray, "3 runs"]
"""Parameters, tokens and losses."""
type _Unknowns = Float[np.ndarray, "fits 5"]
"""The logarithms of E and of both terms at the runs' middle, over the lowest loss; then alpha and beta."""

_LOW, _HIGH = np.array([(-12, 5)] * 3 + [EXPONENT_BOUNDS] * 2).T
_STARTS = np.array(
    [
        [*np.log([floor, 1 - floor, 1 - floor]), alpha, beta]
        for floor, alpha, beta in itertools.product((0.1, 0.5, 0.9), (0.1, 0.3, 0.8), (0.1, 0.3, 0.8))
    ]
)


class Law(NamedTuple):
    """loss = E + A / parameters^alpha + B / tokens^beta. With arrays for constants, it is many laws."""

    E: Any
    A: Any
    B: Any
    alpha: Any
    beta: Any

    def loss(self, parameters: Any, tokens: Any) -> Any:
        return self.E + self.A / parameters**self.alpha + self.B / tokens**self.beta

    def __str__(self) -> str:
        return "loss = {0:.4g} + {1:.4g} / parameters^{3:.3f} + {2:.4g} / tokens^{4:.3f}".format(*self)


def fit_law(runs: Runs) -> Law:
    frame = _Frame(runs)
    unknowns, costs = _descend(_STARTS, frame.sizes, np.log(runs[2] / frame.lowest), np.ones(1), steps=300)
    return Law(*map(float, frame.law(unknowns[costs.argmin()])))


def refit_law(
    law: Law, runs: Runs, errors: Float[np.ndarray, "fits runs"], weights: Float[np.ndarray, "fits runs"]
) -> Law:
    """One for each row of `errors`, by which the logarithms of the losses differ from `law`'s."""
    frame = _Frame(runs)
    start = np.tile(frame.unknowns(law), (len(errors), 1))
    losses = np.log(law.loss(*runs[:2]) / frame.lowest) + errors
    return frame.law(_descend(start, frame.sizes, losses, weights, steps=40)[0])


class _Frame:
    """Measures from the runs' middle. From 1, log A and alpha would move almost as one, and the descent crawl."""

    def __init__(self, runs: Runs) -> None:
        self.lowest, self._middle = runs[2].min(), np.log(runs[:2]).mean(1)
        self.sizes = np.log(runs[:2]) - self._middle[:, None]

    def law(self, unknowns: Float[np.ndarray, "*fits 5"]) -> Law:
        exponents = unknowns[..., 3:]
        factors = self.lowest * np.exp(unknowns[..., 1:3] + exponents * self._middle)
        return Law(self.lowest * np.exp(unknowns[..., 0]), *factors.T, *exponents.T)

    def unknowns(self, law: Law) -> Float[np.ndarray, "5"]:
        logs = np.log(np.array(law[:3]) / self.lowest) - [0, *(law[3:] * self._middle)]
        return np.append(logs, law[3:])


def _descend(
    unknowns: _Unknowns,
    sizes: Float[np.ndarray, "2 runs"],
    losses: Float[np.ndarray, "*fits runs"],
    weights: Float[np.ndarray, "*fits runs"],
    steps: int,
) -> tuple[_Unknowns, Float[np.ndarray, " fits"]]:
    """Levenberg-Marquardt within the bounds, reweighted at each step so that it minimises the Huber loss."""

    def terms_of(unknowns: _Unknowns) -> Float[np.ndarray, "fits 3 runs"]:
        falls = np.pad(unknowns[:, 3:, None] * sizes, [(0, 0), (1, 0), (0, 0)])
        return np.exp(unknowns[:, :3, None] - falls)

    def costs_of(terms: Float[np.ndarray, "fits 3 runs"]) -> Float[np.ndarray, " fits"]:
        misses = abs(np.log(terms.sum(1)) - losses)
        inner = np.minimum(misses, HUBER)
        return (weights * inner * (misses - inner / 2)).sum(1)

    costs, damping = costs_of(terms := terms_of(unknowns)), np.full(len(unknowns), 1e-3)
    for _ in range(steps):
        predicted = terms.sum(1)
        misses, shares = np.log(predicted) - losses, terms / predicted[:, None]
        jacobian = np.concatenate([shares, -shares[:, 1:] * sizes], 1)
        weighted = jacobian * (weights * HUBER / np.maximum(abs(misses), HUBER))[:, None]
        gradient = np.matvec(weighted, misses)
        free = np.where(gradient > 0, unknowns > _LOW, unknowns < _HIGH)
        curvature = weighted @ jacobian.mT * free[:, None] * free[..., None]
        curvature += damping[:, None, None] * np.eye(UNKNOWNS)
        move = np.linalg.solve(curvature, (gradient * free)[..., None])[..., 0]

        tried = np.clip(unknowns - move, _LOW, _HIGH)
        tried_costs = costs_of(tried_terms := terms_of(tried))
        better = tried_costs < costs
        unknowns = np.where(better[:, None], tried, unknowns)
        terms, costs = np.where(better[:, None, None], tried_terms, terms), np.minimum(costs, tried_costs)
        damping = np.clip(damping * np.where(better, 0.3, 4), 1e-10, 1e6)
    return unknowns, costs
