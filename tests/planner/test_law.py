"""Fitting a scaling law, and what the fit says of itself."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.special

from meshrun.common.errors import InputError
from meshrun.planner.scaling.fit import Fit, Point

SIZES, RATIOS = np.geomspace(5e4, 1e6, 4), (5, 10, 20)
TARGET = 3.2e6, 6.4e7


def truth(parameters, tokens):
    return 1 + 44 / parameters**0.35 + 173 / tokens**0.4


def ladder(noise=0.0, seed=0, sizes=SIZES, ratios=RATIOS, law=truth):
    rng, shapes = np.random.default_rng(seed), [(size, size * ratio) for size in sizes for ratio in ratios]
    return [Point(f"run-{n}", *x, law(*x) * math.exp(rng.normal(0, noise))) for n, x in enumerate(shapes)]


def test_exact_losses_give_back_their_law():
    fit = Fit(ladder())
    assert fit.law == pytest.approx((1, 44, 173, 0.35, 0.4), rel=1e-5)
    assert (fit.forecast(*TARGET)["notes"], fit.holdout_error) == ([], pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize("seed", range(3))
def test_scipy_finds_no_lower_huber_loss(seed):
    fit = Fit(ladder(0.01, seed))
    parameters, tokens, losses = fit.runs

    def misses(x):
        return np.log(
            (np.exp(x[0]) + np.exp(x[1]) / parameters ** x[3] + np.exp(x[2]) / tokens ** x[4]) / losses
        )

    def cost(x):
        return scipy.special.huber(1e-3, misses(x)).sum()

    ours, bounds = [*np.log(fit.law[:3]), *fit.law[3:]], ([-30] * 3 + [0.02] * 2, [40] * 3 + [2] * 2)
    starts = [ours, [0, 4, 5, 0.35, 0.4], [-1, 2, 8, 0.2, 0.6]]
    found = (
        scipy.optimize.least_squares(misses, x, bounds=bounds, loss="huber", f_scale=1e-3) for x in starts
    )
    assert cost(ours) <= 1.001 * min(cost(each.x) for each in found)


@pytest.mark.parametrize(
    ("trials", "sizes", "ratios", "noise"),
    [
        (20, 4, RATIOS, 0.005),
        pytest.param(200, 3, (5, 20), 0.005, marks=pytest.mark.slow),
        pytest.param(200, 5, RATIOS, 0.01, marks=pytest.mark.slow),
    ],
)
def test_the_range_holds_a_new_run_and_is_no_wider_than_that_needs(trials, sizes, ratios, noise):
    held, widths = [], []
    for seed in range(trials):
        low, high = Fit(ladder(noise, seed, np.geomspace(5e4, 1e6, sizes), ratios)).loss_range(*TARGET)
        loss = truth(*TARGET) * math.exp(np.random.default_rng([seed, 1]).normal(0, noise))
        held.append(low < loss < high)
        widths.append(math.log(high / low) / 2)
    assert np.mean(held) >= 0.85
    assert np.median(widths) < (16 if sizes == 3 else 9) * noise


def test_the_range_grows_with_noise_and_distance_and_ignores_the_runs_order():
    quiet, noisy = (Fit(ladder(noise)) for noise in (0.002, 0.01))
    near, far = (np.ptp(np.log(quiet.loss_range(size, 20 * size))) for size in (1e6, 1e7))
    assert 2 * near < far < np.ptp(np.log(noisy.loss_range(1e7, 2e8))) / 2
    assert Fit(ladder(0.01)[::-1]).forecast(*TARGET) == noisy.forecast(*TARGET)


def test_a_stray_run_is_named_and_barely_moves_the_forecast():
    points = ladder(0.002)
    points[4] = points[4]._replace(loss=1.5 * points[4].loss)
    found = Fit(points).forecast(*TARGET)
    assert found["loss"] == pytest.approx(truth(*TARGET), rel=0.01)
    assert "run-4 (+" in " ".join(found["notes"])


@pytest.mark.parametrize(
    ("points", "said"),
    [
        ([], "Too few runs"),
        (ladder()[::3] * 3, "needs 6 runs .* and has 4"),
        (ladder(sizes=[1e5], ratios=range(5, 40, 5)), "only one model size"),
        (ladder(sizes=[1e5, 1.01e5, 1e6]), "only two values of the model size"),
        (
            [Point("", 1e5 * n, 1e7 + n, truth(1e5 * n, 1e7)) for n in range(1, 9)],
            "only one number of tokens",
        ),
        (ladder(law=lambda n, d: 3.0), "no trend"),
        (ladder(0.02, law=lambda n, d: 3.0), "no trend"),
        (ladder(law=lambda n, d: 10 - truth(n, d)), "no trend"),
    ],
)
def test_points_that_cannot_support_a_fit_are_refused(points, said):
    with pytest.raises(InputError, match=said):
        Fit(points)


def test_one_ratio_forecasts_along_that_ratio_alone():
    fit = Fit(ladder(0.001, sizes=np.geomspace(5e4, 1e6, 9), ratios=[20]))
    found = fit.forecast(*TARGET)
    assert found["loss"] == pytest.approx(truth(*TARGET), rel=0.02)
    assert "about 20 tokens a parameter" in found["notes"][0]
    with pytest.raises(InputError, match="cannot tell what 100 would give"):
        fit.forecast(1e6, 1e8)
    with pytest.raises(InputError, match="cannot weigh"):
        fit.require_tradeoff()


def test_runs_of_one_flop_budget_say_nothing_of_a_larger_one():
    fit = Fit([Point("", size, 1e12 / size, truth(size, 1e12 / size)) for size in np.geomspace(5e4, 1e6, 9)])
    with pytest.raises(InputError, match=r"follow from their size, as parameters\^-2,"):
        fit.forecast(*TARGET)


@pytest.mark.parametrize(
    ("points", "target", "said"),
    [
        (ladder(sizes=SIZES[1:], ratios=[5, 20]), TARGET, "6 runs are few"),
        (ladder(law=lambda n, d: truth(1e6, d)), TARGET, "does not fall with parameters"),
        (ladder(law=lambda n, d: truth(1e6, d) + (5e4 / n) ** 4), TARGET, "alpha ended at its bound of 2"),
        (ladder(law=lambda n, d: truth(n, d) - 1.1), TARGET, "no floor"),
        (ladder(0.05), TARGET, "scatter by"),
        (ladder(0.05), TARGET, "range is wide"),
        ([*ladder()[:-1], Point("", 1e6, 2e7, 1.1 * truth(1e6, 2e7))], TARGET, "largest one's loss by -9.1%"),
        (ladder(), (1e8, 2e9), "far extrapolation: 10,000 times"),
        (ladder(), (1e6, 2e8), "200 tokens a parameter, where the runs have 5 to 20"),
    ],
)
def test_lesser_doubts_are_notes(points, target, said):
    assert said in " ".join(Fit(points).forecast(*target)["notes"])
