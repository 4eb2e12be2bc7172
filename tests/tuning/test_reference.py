"""Tuning with no options, on problems with known optima and on data that defeats other libraries."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import model_selection
from sklearn.gaussian_process import kernels
from sklearn.kernel_ridge import KernelRidge
from statsmodels.datasets import co2

import kernax as kx
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("either_engine")

X_TREND, Y_TREND, Z_TREND, TRUTH = problems.trend_with_oscillation()
X, Y, _ = problems.table(60)
Z, Y_TEST, _ = problems.table(100, seed=1)
ALL_ONES = kx.Ridge(1.0 * kx.RBF([1.0, 1.0, 1.0]), mean="constant")


def seasonal_trend(lengthscale=1.0, period=1.0):
    return kx.Periodic(lengthscale, period) * (1.0 * kx.Linear(1.0))


def trend_error(model):
    return np.mean((model.fit(X_TREND, Y_TREND).predict(Z_TREND) - TRUTH) ** 2)


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (kx.Linear(), kernels.DotProduct(0.0, "fixed")),
        (kx.RBF(0.5**0.5), kernels.RBF(0.5**0.5)),
        (seasonal_trend(), kernels.ExpSineSquared() * (1.0 * kernels.DotProduct(1.0))),
    ],
    ids=["linear", "rbf", "product"],
)
def test_untuned_kernels_predict_as_scikit_learn_does(kernel, reference):
    expected = KernelRidge(0.1, kernel="precomputed").fit(reference(X_TREND), Y_TREND)
    predictions = kx.Ridge(kernel, 0.1).fit(X_TREND, Y_TREND).predict(Z_TREND)
    assert_allclose(predictions, expected.predict(reference(Z_TREND, X_TREND)), atol=1e-10)


def test_a_grid_search_picks_what_scikit_learn_picks():
    def r2(model, train, test):
        errors = model.fit(X_TREND[train], Y_TREND[train]).predict(X_TREND[test]) - Y_TREND[test]
        return 1 - np.mean(errors**2) / np.var(Y_TREND[test])

    def score(values):
        return sum(r2(kx.Ridge(seasonal_trend(*values)), *split) for split in model_selection.KFold(5).split(X_TREND))

    best = max(itertools.product([0.1, 1, 10], repeat=2), key=score)
    assert best == (1, 10)
    assert trend_error(kx.Ridge(seasonal_trend(*best))) == pytest.approx(0.00641, abs=5e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_wrong_starting_period_does_not_defeat_it(seed):
    result = kx.tune(kx.Ridge(seasonal_trend()), X_TREND, Y_TREND, seed=seed)
    assert result.converged and -result.loss > 0.78
    assert trend_error(result.model) < 0.00125
    assert_allclose(result.loss, oracles.likelihood(result.model, X_TREND, Y_TREND), atol=1e-7)


def test_mauna_loa():
    monthly = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
    years = monthly.index.year + (monthly.index.month - 1) / 12
    kernel = (
        50.0**2 * kx.RBF(50.0)
        + 2.0**2 * kx.RBF(100.0) * kx.Periodic(1.0, 1.0)
        + 0.5**2 * kx.RationalQuadratic(1.0, 1.0)
        + 0.1**2 * kx.RBF(0.1)
    )
    result = kx.tune(kx.Ridge(kernel, 0.01), years, monthly - monthly.mean(), frozen=["*.period"], progress=False)
    assert result.converged and -result.loss > -115.06
    assert result.model.kernel.terms[1].factors[2].period == 1


@pytest.mark.parametrize("objective", [kx.MarginalLikelihood(), kx.LeaveOneOut()], ids=["likelihood", "leave-one-out"])
def test_raw_units_do_as_well_as_standard_ones(objective):
    def error(units, origin, unit, level):
        inputs, targets = X * units + origin, Y[:, 1] * unit + level
        fit = kx.tune(ALL_ONES, inputs, targets, objective=objective).model.fit(inputs, targets)
        return np.median(np.abs((fit.predict(Z * units + origin) - level) / unit - Y_TEST[:, 1]))

    standard = error(1, 0, 1, 0)
    assert standard < 0.12
    assert error(np.array([1e-5, 30, 1e5]), np.array([1e-4, 300, 1e6]), 400, 5000) < 1.05 * standard
    assert error(np.array([600, 1e9, 1e-9]), np.array([1.7e9, 0, 0]), 1e-8, 0) < 1.05 * standard


@pytest.mark.parametrize("objective", [kx.MarginalLikelihood(), kx.LeaveOneOut()], ids=["likelihood", "leave-one-out"])
def test_noise_free_targets_converge_at_a_small_lam(objective):
    result = kx.tune(ALL_ONES, X, np.sin(X[:, 0]), objective=objective)
    fit = result.model.fit(X, np.sin(X[:, 0]))
    assert result.converged and result.model.lam * result.model.scale < 1e-6
    assert fit.report.note == ""
    assert np.median(np.abs(fit.predict(Z) - np.sin(Z[:, 0]))) < 1e-4


@pytest.mark.parametrize("objective", [kx.MarginalLikelihood(), kx.LeaveOneOut()], ids=["likelihood", "leave-one-out"])
@pytest.mark.parametrize(
    ("inputs", "targets"),
    [(X, np.full(60, 3.0)), (X, np.zeros(60)), (X * [1, 1, 0], Y[:, 1]), (X * 0, Y[:, 1]), (X[:2], Y[:2, 1])],
    ids=["constant y", "zero y", "constant column", "constant X", "two rows"],
)
def test_degenerate_data_gets_sensible_answers(objective, inputs, targets):
    fit = kx.tune(ALL_ONES, inputs, targets, objective=objective).model.fit(inputs, targets)
    assert np.mean((fit.predict(inputs) - targets) ** 2) <= 1.001 * np.var(targets) + 1e-20
    assert np.all(np.isfinite(fit.variance(Z, noise=True)))


def test_one_row():
    fit = kx.tune(ALL_ONES, X[:1], [2.0]).model.fit(X[:1], [2.0])
    assert_allclose(fit.predict(Z), 2)
    assert np.all(np.isfinite(fit.variance(Z, noise=True)))
