"""Inputs at the edge of floating point: nearly collinear columns, extreme weights, wild targets, tiny λ."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from kernax.solvers.features import iteration
from tests import oracles, problems

rng = np.random.default_rng(0)
x, y = problems.curve()
z = np.linspace(-3, 3, 9)


def start_and_end():
    start, length = 1.5e9 + rng.uniform(0, 3e8, 60), rng.uniform(0, 300, 60).round()
    return np.column_stack([start.round(), start.round() + length]), length / 100


def one_wild_row():
    X = np.vstack([np.full(3, 9999999.0), rng.normal(size=(59, 3))])
    return X, X @ [1.0, -3.0, 2.0]


@pytest.mark.parametrize("solver", [kx.Cholesky(), kx.Primal(), kx.Nystrom(5)], ids=str)
@pytest.mark.parametrize("data", [start_and_end(), one_wild_row()], ids=["start and end", "wild row"])
def test_a_linear_mean_keeps_every_real_direction(data, solver):
    X, truth = data
    fit = kx.Ridge(kx.Constant(1e-3), 1.0, "linear", solver).fit(X[:50], truth[:50])
    assert_allclose(fit.predict(X[50:]), truth[50:], atol=1e-6)


def test_a_linear_mean_drops_a_direction_that_is_only_rounding():
    X = 1e9 + rng.normal(size=(40, 2))
    wider, model = np.column_stack([X, X @ [0.1, 0.7]]), kx.Ridge(kx.RBF().on([0, 1]), 0.1, "linear")
    assert_allclose(model.fit(wider, y).predict(wider), model.fit(X, y).predict(X), atol=1e-5)


@pytest.mark.parametrize("rounded", [lambda X: X.astype(np.float32), lambda X: X.round(8)], ids=["float32", "decimal"])
def test_a_linear_mean_does_not_fit_the_rounding_of_stored_columns(rounded):
    shares = np.random.default_rng(0).dirichlet(np.ones(3), 40)
    fits = (kx.Ridge(kx.RBF(), 0.1, "linear").fit(X, y) for X in (rounded(shares), shares))
    assert_allclose(*(fit.predict([[0.33, 0.33, 0.33]]) for fit in fits), atol=1e-4)


def prediction(solver, kernel=kx.RBF()):
    return lambda weight: kx.Ridge(kernel, 0.1, "constant", solver).fit(x, y, weight).predict(z).sum()


MODEL = kx.Ridge(kx.RBF(), 0.1, "constant")
OF_WEIGHTS = {
    "Cholesky": prediction(kx.Cholesky()),
    "Eigen": prediction(kx.Eigen()),
    "ConjugateGradient": prediction(kx.ConjugateGradient(1e-10)),
    "Nystrom": prediction(kx.Nystrom(z)),
    "Primal": prediction(kx.Primal(), kx.Polynomial(3)),
    "variance": lambda weight: MODEL.fit(x, y, weight).variance(z).sum(),
    "LeaveOneOut": lambda weight: kx.LeaveOneOut()(MODEL, x, y, weight),
    "KFold": lambda weight: kx.KFold(4)(MODEL, x, y, weight),
    "Holdout": lambda weight: kx.Holdout(z, np.sin(z))(MODEL, x, y, weight),
    "Holdout's own": lambda weight: kx.Holdout(x, y, weight)(MODEL, z, np.sin(z)),
}


@pytest.mark.parametrize("name", OF_WEIGHTS)
def test_a_weight_of_zero_has_its_one_sided_derivative(x64, name):
    function, weight, step = OF_WEIGHTS[name], 1.0 * (np.arange(40) % 13 != 0), 1e-4
    value, gradient = jax.jit(jax.value_and_grad(function))(weight)
    assert_allclose(value, function(weight), rtol=1e-8)
    for row in (0, 13, 39):
        at = [function(weight + k * step * (np.arange(40) == row)) for k in range(3)]
        assert_allclose(gradient[row], (4 * at[1] - 3 * at[0] - at[2]) / (2 * step), rtol=1e-3)


@pytest.mark.parametrize(
    "solver", [kx.Auto(), kx.Eigen(), kx.ConjugateGradient(1e-8), kx.Nystrom(x)], ids=lambda value: type(value).__name__
)
def test_very_heavy_rows_are_interpolated_and_the_others_smoothed(solver):
    heavy = np.arange(40) % 20 == 7
    expected = oracles.posterior(MODEL, x, y, z, np.where(heavy, 1e7, 1)).mean[:, 0]
    fit = kx.Ridge(kx.RBF(), 0.1, "constant", solver).fit(x, y, np.where(heavy, 1e20, 1))
    assert_allclose(fit.predict(z), expected, atol=1e-3)


@pytest.mark.parametrize("lam", [1e-4, 1e-5, 1e-7])
@pytest.mark.parametrize("solver", [kx.Auto(), kx.Cholesky(), kx.Nystrom(x)], ids=lambda value: type(value).__name__)
def test_float32_never_inflates_a_variance(lam, solver):
    fit = kx.Ridge(kx.RBF(), lam, solver=solver, dtype=np.float32).fit(x, y)
    assert "float64" in fit.report.note
    assert_allclose(fit.variance(z), np.diag(oracles.posterior(kx.Ridge(kx.RBF(), lam), x, y, z).covariance), rtol=0.01)


@pytest.mark.parametrize("row", [0, 700])
@pytest.mark.parametrize("solver", ["ConjugateGradient", "Nystrom"])
def test_a_wild_target_does_not_loosen_an_iteration(monkeypatch, solver, row):
    inputs = np.random.default_rng(0).uniform(0, 30, (1000, 2))
    targets = np.sin(inputs[:, 0]) + 0.1 * np.random.default_rng(1).normal(size=1000)
    inputs[row], targets[row] = 100, 1e5
    monkeypatch.setattr(iteration, "_affordable_passes", lambda *_: 0)
    direct, iterative = kx.Cholesky(), kx.ConjugateGradient()
    if solver == "Nystrom":
        direct = iterative = kx.Nystrom(inputs[1:31], variances=False)
    expected = kx.Ridge(kx.RBF(3.0), 0.01, solver=direct).fit(inputs, targets).predict(inputs)
    monkeypatch.setattr(iteration, "_affordable_passes", lambda *_: 200)
    fit = kx.Ridge(kx.RBF(3.0), 0.01, solver=iterative).fit(inputs, targets)
    assert fit.report.iterations > 0
    assert np.sqrt(np.mean((fit.predict(inputs) - expected) ** 2)) < 0.005


def test_the_root_of_a_variance_has_a_finite_gradient_at_the_data(x64):
    points = np.linspace(0, 15, 16)
    fit = kx.Ridge(kx.RBF(), 0.0).fit(points, np.sin(points))
    for derivative in (jax.grad, jax.jacfwd):
        slopes = jax.vmap(derivative(lambda point: fit.variance(point[None])[0] ** 0.5))(points)
        assert np.all(np.abs(slopes) < 1)
