import pickle
import tracemalloc

import jax
import numpy as np
import pytest

import kernax as kx
from kernax.linalg import conjugate_gradient
from kernax.parameters import replace
from kernax.solvers.dual.budget import Budget
from tests import oracles, problems

# More rows than the preconditioner's rank, so that the iteration has work to do.
X, y, weight = problems.table(250)
Z, y_val, _ = problems.table(12, seed=1)


def model(solver, lam=0.05, lengthscale=(1.0, 2.0, 3.0)):
    return kx.Ridge(1.5 * kx.RBF(lengthscale), lam, "linear", solver)


def true_residual(fit, X, y, weight):
    """‖Bα − target‖ / ‖y‖ for the worst output, from predictions at the training rows."""
    used = weight > 0
    misfit = (y - fit.predict(X))[used] - fit.model.lam * fit.coef[used] / weight[used, None]
    root = np.sqrt(weight[used, None])
    return np.max(np.linalg.norm(root * misfit, axis=0) / np.linalg.norm(root * y[used], axis=0))


def test_matches_cholesky():
    fit, exact = (model(solver).fit(X, y, weight) for solver in (kx.ConjugateGradient(1e-10), kx.Cholesky()))
    assert fit.report.solver == "ConjugateGradient" and fit.report.ok and fit.report.iterations > 1
    np.testing.assert_allclose(fit.predict(Z), exact.predict(Z), atol=1e-8)
    np.testing.assert_allclose(fit.coef, exact.coef, atol=1e-7)
    np.testing.assert_allclose(fit.variance(Z), exact.variance(Z), rtol=1e-7)


@pytest.mark.parametrize("lam", [1e-3, 1e-8])
def test_variances_keep_their_digits_at_low_noise(lam):
    fit = model(kx.ConjugateGradient(1e-7), lam).fit(X, oracles.gram(kx.RBF(3.0), X, Z[:2]), weight)
    expected = oracles.posterior(fit.model, X, oracles.gram(kx.RBF(3.0), X, Z[:2]), Z, weight)
    np.testing.assert_allclose(fit.predict(Z), expected.mean, atol=1e-5)
    np.testing.assert_allclose(fit.variance(Z)[:, 0], np.diag(expected.covariance), rtol=1e-4)


def test_variances_converge_near_the_rounding_of_the_kernel():
    x, z = np.linspace(0, 4 * np.pi, 100), np.linspace(-1, 13, 9)
    fit = kx.Ridge(kx.RBF(1.47), 1e-11, solver=kx.ConjugateGradient(1e-6, max_iterations=50)).fit(x, np.sin(x))
    expected = np.diag(oracles.posterior(fit.model, x, np.sin(x), z).covariance)
    np.testing.assert_allclose(fit.variance(z), expected, rtol=1e-2)


def test_a_loose_tolerance_still_bounds_each_variance_relative_to_itself():
    fit = model(kx.ConjugateGradient(1e-10), 1e-3, (0.7, 0.7, 0.7)).fit(X, y, weight)
    # So little memory also splits the rows of Z into batches.
    loose = kx.ConjugateGradient(1e-2, memory=Budget(0, 256, 3).least(12))
    variance = replace(fit, posterior=replace(fit.posterior, solver=loose)).variance(X[:12])
    expected = oracles.posterior(fit.model, X, y, X[:12], weight).covariance
    np.testing.assert_allclose(variance[:, 0], np.diag(expected), rtol=1e-2)


@pytest.mark.parametrize("size", [1e-170, 0.0, 1e170])
def test_targets_of_any_size(size):
    fit = model(kx.ConjugateGradient(1e-10)).fit(X, y * [1, size], weight)
    expected = oracles.posterior(fit.model, X, y, Z, weight).mean
    np.testing.assert_allclose(fit.predict(Z), expected * [1, size], rtol=1e-6)


def test_float32_tiles_reach_a_float64_residual_with_part_of_them_kept():
    X, y, weight = problems.table(1100)
    memory = Budget(0, 1152, 3).least(3) + 3e6
    kernel = kx.Laplacian(2.0).on([0]) + problems.Cauchy(2.0)
    fit = kx.Ridge(kernel, 0.05, "constant", kx.ConjugateGradient(1e-10, memory)).fit(X, y, weight)
    assert true_residual(fit, X, y, weight) < 1e-10
    np.testing.assert_allclose(fit.predict(Z), oracles.posterior(fit.model, X, y, Z, weight).mean, atol=1e-8)


def test_float32_tiles_that_stall_give_way_to_float64(monkeypatch):
    def spoiled(system, mesh, dtype, memory):
        matrix = cached(system, mesh, dtype, memory)
        return replace(matrix, tiles=np.full(matrix.tiles.shape, np.nan, dtype)) if dtype == np.float32 else matrix

    cached = conjugate_gradient.cached
    monkeypatch.setattr(conjugate_gradient, "cached", spoiled)
    monkeypatch.setattr(conjugate_gradient, "_FEWEST_MIXED_ROWS", 0)
    assert true_residual(model(kx.ConjugateGradient(1e-10)).fit(X, y, weight), X, y, weight) < 1e-10


def test_a_solve_shows_progress_and_can_be_interrupted(monkeypatch):
    shown = []

    def interrupt(bar, gain):
        shown.append(gain)
        if len(shown) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.tqdm.update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model(kx.ConjugateGradient(1e-10)).fit(X, y, weight)
    assert 0 < shown[-1] < 1


def test_a_fit_keeps_nothing_large():
    fit = model(kx.ConjugateGradient(1e-10)).fit(X, y, weight)
    assert max(np.size(leaf) for leaf in jax.tree.leaves(fit)) <= 256 * 4
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).variance(Z), fit.variance(Z))


@pytest.mark.parametrize(
    ("solver", "lam", "message"),
    [
        (kx.ConjugateGradient(1e-10, max_iterations=1), 0.05, "after 1 iterations.*Raise max_iterations"),
        (kx.ConjugateGradient(1e-18), 0.05, "stopped falling"),
        (kx.ConjugateGradient(), 0.0, "did not converge"),
    ],
)
def test_an_unconverged_fit_raises(solver, lam, message):
    with pytest.raises(kx.SolverError, match=message):
        model(solver, lam).fit(np.round(X) if lam == 0 else X, y, weight)


def test_an_unconverged_variance_raises():
    fit = model(kx.ConjugateGradient(1e-10)).fit(X, y, weight)
    hurried = replace(fit, posterior=replace(fit.posterior, solver=kx.ConjugateGradient(1e-10, max_iterations=1)))
    with pytest.raises(kx.SolverError, match="did not converge"):
        hurried.variance(Z)


def test_gradients_match_finite_differences_and_a_traced_failure_is_nan(x64):
    def loss(model):
        fit = model.fit(X, y, weight)
        return ((fit.predict(Z) - y_val) ** 2).mean() + jax.numpy.log(fit.variance(Z)).mean(), fit.report.ok

    iterative, step = model(kx.ConjugateGradient(1e-10)), jax.jit(jax.value_and_grad(loss, has_aux=True))

    def dense(model):
        posterior = oracles.posterior(model, X, y, Z, weight)
        return np.mean((posterior.mean - y_val) ** 2) + np.log(model.scale * np.diag(posterior.covariance)).mean()

    (value, ok), gradient = step(iterative)
    assert ok and value == pytest.approx(dense(iterative), rel=1e-8)
    oracles.assert_gradient(gradient, dense, iterative)
    (value, ok), gradient = step(model(iterative.solver, 0.0, (30.0, 30.0, 30.0)))
    assert not ok and np.isnan(value) and np.isnan(gradient.lam)


def test_the_likelihood_and_its_gradient_are_close_and_repeatable(x64):
    step = jax.jit(jax.value_and_grad(lambda model: kx.MarginalLikelihood()(model, X, y, weight)))
    iterative = model(kx.ConjugateGradient(1e-8, probes=256), lengthscale=(0.5, 0.7, 0.9))
    value, gradient = step(iterative)
    assert value == step(iterative)[0]
    # One probe errs by up to about ten nats, in the value and in the slope along the log of a parameter.
    assert value == pytest.approx(oracles.likelihood(iterative, X, y, weight), abs=1)
    for name in ("lam", "kernel"):
        direction = replace(jax.tree.map(np.zeros_like, iterative), **{name: getattr(iterative, name)})
        slope = oracles.slope(lambda model: oracles.likelihood(model, X, y, weight), iterative, direction)
        assert sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction), strict=True)) == pytest.approx(
            slope, abs=2
        )


def test_refuses_before_allocating():
    rows = np.broadcast_to(0.0, (2_000_000, 1))
    tracemalloc.start()
    with pytest.raises(kx.TooLargeError, match="needs memory="):
        kx.Ridge(kx.RBF(), solver=kx.ConjugateGradient(memory=1e8)).fit(rows, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes
    with pytest.raises(ValueError, match="does not cross-validate"):
        kx.LeaveOneOut()(model(kx.ConjugateGradient()), X, y)


@pytest.mark.parametrize("memory", [5e8, 2e9, 8e10])
@pytest.mark.parametrize("columns", [1, 512])
def test_the_plan_keeps_to_its_budget(memory, columns):
    # A card's tiles alone need more than the smallest of these.
    memory = max(memory, Budget(memory, 36_864, 8).least(1))
    budget = Budget(memory, 36_864, 8)
    rank = budget.rank(1)
    batch = budget.batch(rank, columns)
    assert columns % batch == 0 and budget.for_tiles(rank, batch) >= 0
    assert 8 * 36_864 * (rank + batch) + budget.for_tiles(rank, batch) < memory


@pytest.mark.parametrize(
    "settings", [{"tol": 0}, {"tol": np.nan}, {"memory": -1}, {"memory": 0}, {"mesh": 4}, {"max_iterations": 0}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        kx.ConjugateGradient(**settings)
