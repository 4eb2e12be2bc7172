"""What Auto chooses, and where it turns when that fails."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from kernax.solvers import conjugate_gradient, planner
from kernax.solvers.rows import Data
from tests import oracles, problems

X, Y, WEIGHT = problems.table()
Z = problems.table(9, seed=1)[0]


@pytest.mark.parametrize(
    ("kernel", "lam", "shape", "outputs", "memory", "expected"),
    [
        (kx.RBF(), 0.1, (20_000, 8), 1, 64e9, kx.Cholesky),
        (kx.RBF(), 0.1, (50_000, 8), 1, 64e9, kx.ConjugateGradient),
        (kx.RBF(), 0.1, (50_000, 8), 500, 64e9, kx.Cholesky),
        (kx.RBF(), 0.1, (20_000, 8), 1, 1e9, kx.ConjugateGradient),
        (kx.RBF(), 0.0, (1000, 8), 1, 64e9, kx.Eigen),
        (kx.Linear(), 0.1, (1_000_000, 50), 1, 1e9, kx.Primal),
        (kx.Linear(), 0.1, (10, 50), 1, 1e9, kx.Primal),
        (kx.Linear(), 0.1, (1000, 900), 1, 1e9, kx.Cholesky),
        (kx.Linear(), 0.0, (1000, 900), 1, 1e9, kx.Primal),
        (kx.Polynomial(3), 0.1, (2000, 100), 1, 64e9, kx.Cholesky),
    ],
)
def test_choice(x64, monkeypatch, kernel, lam, shape, outputs, memory, expected):
    monkeypatch.setattr("kernax.device.free_memory", lambda: memory)
    data = Data(*(np.broadcast_to(1.0, size) for size in (shape, (shape[0], outputs), shape[:1])))
    assert type(kx.Ridge(kernel, lam).plan(data, "fit")[0][0]) is expected


@pytest.mark.parametrize(("steps", "solver"), [(1000, "ConjugateGradient"), (1, "Cholesky")])
def test_predictions_do_not_jump_at_the_switch_to_iteration(monkeypatch, steps, solver):
    monkeypatch.setattr(conjugate_gradient, "_TYPICAL_STEPS", 0)
    monkeypatch.setattr(kx.Cholesky, "cost", lambda *_: (steps + 0.5) * 40**2 * 107)
    if steps == 1:
        monkeypatch.setitem(planner._ITERATIVE, 8, kx.ConjugateGradient(1e-30))
    model = problems.table_model()
    fit, expected = model.fit(X, Y, WEIGHT), oracles.posterior(model, X, Y, Z, WEIGHT)
    assert fit.report.solver == solver
    assert ("did not converge" in fit.report.note) == (steps == 1)
    assert_allclose(fit.predict(Z), expected.mean, atol=1e-5)
    assert_allclose(fit.variance(Z), np.diag(expected.covariance)[:, None] * model.scale, rtol=1e-8)


def test_a_singular_system_of_badly_scaled_features_goes_to_primal(monkeypatch):
    monkeypatch.setattr(kx.Primal, "cost", lambda *_: np.inf)
    scales = np.array([1e-4, 300, 1e6])
    fit = kx.Ridge(kx.Linear(), lam=1e-18).fit(X * scales, Y)
    assert fit.report.solver == "Primal"
    assert "Cholesky failed" in fit.report.note
    assert_allclose(fit.predict(Z * scales), Z @ np.linalg.lstsq(X, Y)[0], rtol=1e-8)
