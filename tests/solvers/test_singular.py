import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from kernax.solvers import eigen
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("either_engine")

SOLVERS = pytest.mark.parametrize("solver", [kx.Auto(), kx.Cholesky(), kx.Eigen()], ids=["Auto", "Cholesky", "Eigen"])


def test_noise_against_lam():
    rng, x, z = np.random.RandomState(42), np.linspace(-3, 3, 50), np.linspace(-3.5, 3.5, 300)

    def error(noise, lam):
        fit = kx.Ridge(kx.RBF(), lam).fit(x, np.sin(x) + noise * rng.randn(50))
        return np.mean((fit.predict(z) - np.sin(z)) ** 2)

    clean, noisy = ([error(noise, lam) for lam in (0, 1e-6, 0.1)] for noise in (0, 0.1))
    assert clean[0] < 1e-5 and 100 < noisy[0] < np.inf
    assert_allclose(clean[1:] + noisy[1:], [8.4453e-6, 0.00427712, 0.368313, 0.00777251], rtol=1e-5)


@SOLVERS
def test_distinct_points_are_interpolated(solver):
    x, y = np.linspace(-4, 4, 9), problems.curve(9)[1]
    fit = kx.Ridge(kx.RBF(), 0.0, solver=solver).fit(x, y)
    assert_allclose(fit.predict(x), y, atol=1e-12)
    assert fit.report.note == "" and fit.report.rank == 9


def test_a_singular_kernel_gives_the_pseudoinverse_solution():
    (X, Y, _), Z, kernel = problems.table(), problems.table(9, seed=1)[0], kx.Linear()
    fit = kx.Ridge(kernel, 0.0, solver=kx.Eigen()).fit(X, Y)
    assert_allclose(fit.coef, np.linalg.pinv(X @ X.T, hermitian=True, rtol=1e-12) @ Y, atol=1e-12)
    assert fit.report.rank == 3 and "37" in fit.report.note
    null_vector = np.linalg.svd(X)[0][:, -1:]
    assert_allclose(oracles.gram(kernel, Z, X) @ (fit.coef + null_vector), fit.predict(Z), atol=1e-12)


def test_a_singular_kernel_with_a_mean_gives_least_squares():
    (X, Y, weight), Z = problems.table(), problems.table(9, seed=1)[0]
    root, H = np.sqrt(weight)[:, None], oracles.basis("linear", X)
    fit = kx.Ridge(kx.Linear(), 0.0, "constant", kx.Eigen()).fit(X, Y, weight)
    assert_allclose(fit.predict(Z), oracles.basis("linear", Z) @ np.linalg.lstsq(root * H, root * Y)[0], atol=1e-9)


@SOLVERS
@pytest.mark.parametrize("lam", [0, 1e-14])
def test_a_numerically_singular_kernel_stays_finite_and_says_so(solver, lam):
    x, z = np.linspace(0, 4 * np.pi, 100), np.linspace(1, 11, 9)
    fit = kx.Ridge(kx.RBF(1.47), lam, solver=solver).fit(x, np.sin(x))
    assert_allclose(fit.predict(z), np.sin(z), atol=1e-6)
    assert np.all((fit.variance(z) >= 0) & (fit.variance(z) < 1e-8))
    assert_allclose(fit.sample(0, z, 2), [np.sin(z)] * 2, atol=1e-3)
    altered = fit.report.jitter > 0 or fit.report.rank < 100
    assert ("singular" in fit.report.note) == altered
    assert altered or (lam > 0 and fit.report.residual < 1e-8)


@SOLVERS
@pytest.mark.parametrize("lam", [0, 1e-300, 1e-16])
def test_one_x_with_two_ys_gives_their_mean(solver, lam):
    rng = np.random.default_rng(0)
    for _ in range(50):
        x, y = 1.5 * np.arange(9) + rng.uniform(size=9), rng.normal(size=9)
        first, second = rng.choice(9, 2, replace=False)
        x[second] = x[first]
        fit = kx.Ridge(kx.RBF(), lam, solver=solver).fit(x, y)
        tolerance = 2e-3 if fit.report.jitter else 1e-9
        assert_allclose(fit.predict(x)[first], (y[first] + y[second]) / 2, atol=tolerance)


@SOLVERS
def test_variances_at_the_training_rows_are_not_negative(solver):
    x, y = problems.curve(10)
    fit = kx.Ridge(kx.Linear(1.0) ** 2, 1e-10, solver=solver).fit(x, y)
    assert np.all((fit.variance(x) >= 0) & (fit.variance(x) < 1e-8))


def test_an_indefinite_matrix_is_solved_by_auto_and_refused_by_cholesky():
    matrix, y = np.array([[1.0, 2.0], [2.0, 1.0]]), np.array([1.0, 3.0])
    fit = kx.Ridge(kx.Precomputed(matrix), 0.1).fit([0, 1], y)
    assert_allclose(fit.coef, np.linalg.solve(matrix + 0.1 * np.eye(2), y))
    assert fit.report.solver == "Eigen" and "Cholesky failed" in fit.report.note
    with pytest.raises(kx.SolverError, match=r"not positive definite.*Eigen"):
        kx.Ridge(kx.Precomputed(matrix), 0.1, solver=kx.Cholesky()).fit([0, 1], y)


def test_auto_adds_jitter_where_eigen_would_be_too_slow(monkeypatch):
    monkeypatch.setattr(eigen, "MOST_DECOMPOSED", 10)
    x = np.linspace(0, 4 * np.pi, 100)
    report = kx.Ridge(kx.RBF(1.47), 1e-16).fit(x, np.sin(x)).report
    assert report.solver == "Cholesky" and 0 < report.jitter < 1e-10


@SOLVERS
def test_an_overflowing_kernel_raises(solver):
    x, y = problems.curve(10)
    with pytest.raises(ValueError, match="not finite"):
        kx.Ridge(kx.Linear(1.0) ** 2, 0.1, solver=solver).fit(1e100 * x, y)


@pytest.mark.parametrize("size", [1e-170, 1e170])
def test_targets_whose_squares_leave_the_range_of_floats(size):
    (x, y), model = problems.curve(), kx.Ridge(kx.RBF(), 0.1)
    assert_allclose(model.fit(x, size * y).coef, size * model.fit(x, y).coef, rtol=1e-9)


def test_one_unsolvable_output_among_many_shows_in_the_residual():
    inputs = np.repeat(np.arange(5.0), 2)
    targets = 1e6 * np.sin(inputs[:, None] + np.arange(40))
    model = kx.Ridge(kx.RBF(0.5), 0.0, solver=kx.Eigen())
    assert model.fit(inputs, targets).report.residual < 1e-12
    # Opposite values at each repeated input leave all of this output unexplained.
    targets[:, 7] = np.resize([1.0, -1.0], 10)
    np.testing.assert_allclose(model.fit(inputs, targets).report.residual, 1.0)
