import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import kernax as kx
from kernax import plot
from kernax.estimators import KernelRegressor
from tests.experiments.dense import condition, rbf, trend_basis

rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 5, (180, 2)), rng.uniform(0, 5, (4, 2))
W, OWN, NOISE, UNIT = rng.normal(size=(3, 2)), np.array([0.2, 0.5, 0.1]), np.array([1, 3, 0.5]), np.array([1, 50, 0.1])
Y = UNIT * (np.sin(X) @ W.T + 3 + 0.1 * rng.normal(size=(180, 3)))
BLANK = np.where(rng.random(Y.shape) < 0.6, np.nan, Y)
WEIGHT = rng.uniform(0.5, 2, 180)


def model(mean="zero", loadings=W, noise=NOISE, scale=1.3, lam=0.02, **options):
    return kx.Ridge(kx.RBF(scale), lam, mean, outputs=kx.Correlated(2, loadings, OWN, noise, UNIT), **options)


def oracle(y, mean, loadings=W, noise=NOISE, scale=1.3, lam=0.02):
    points, mixing = np.vstack([X, Z]), UNIT[:, None] * (loadings @ loadings.T + np.diag(OWN)) * UNIT
    joint, basis = np.kron(rbf(points, points, scale), mixing), np.kron(trend_basis(mean, points), np.eye(3))
    return condition(joint, basis, y.ravel(), np.kron(lam / WEIGHT, noise * UNIT**2))


@pytest.mark.usefixtures("either_engine")
@pytest.mark.parametrize("mean", ["zero", "linear"])
@pytest.mark.parametrize(("y", "solver"), [(Y, "Kronecker"), (BLANK, "Cholesky")], ids=["complete", "blanks"])
def test_outputs_condition_as_the_dense_formulas_do(y, solver, mean):
    fit, (means, covariance, loss) = model(mean).fit(X, y, WEIGHT), oracle(y, mean)
    means, variances = means.reshape(4, 3), covariance.diagonal().reshape(4, 3)
    assert fit.report.solver == solver
    assert_allclose(fit.predict(Z), means, rtol=1e-7)
    assert_allclose(fit.variance(Z), variances, rtol=1e-6)
    assert_allclose(fit.covariance(Z), np.einsum("aibi->abi", covariance.reshape(4, 3, 4, 3)), rtol=1e-4, atol=1e-9)
    spread = np.sqrt(variances + 0.02 * NOISE * UNIT**2)
    assert_allclose(fit.quantile(Z, 0.9), norm.ppf(0.9, means, spread), rtol=1e-7)
    assert_allclose(fit.log_density(Z, Y[:4]), norm.logpdf(Y[:4], means, spread), rtol=1e-5)
    assert_allclose(sum(part.mean for part in fit.components(Z)), means, rtol=1e-7)
    assert_allclose(kx.MarginalLikelihood()(model(mean), X, y, WEIGHT), loss, rtol=1e-8)


@pytest.mark.parametrize("y", [Y, BLANK], ids=["complete", "blanks"])
def test_the_gradient_matches_differences_of_the_dense_loss(y, x64):
    def values(v):
        return {"loadings": v[:6].reshape(3, 2), "noise": v[6:9], "scale": v[9], "lam": v[10]}

    v = np.r_[W.ravel(), NOISE, 1.3, 0.02]
    found = jax.jit(jax.grad(lambda v: kx.MarginalLikelihood()(model("constant", **values(v)), X, y, WEIGHT)))(v)
    step = 1e-5 * v * rng.normal(size=11)
    above, below = (oracle(y, "constant", **values(v + sign * step))[2] for sign in (1, -1))
    assert_allclose(np.asarray(found) @ step, (above - below) / 2, rtol=1e-4)


def test_the_tuners_own_derivatives_are_jaxs(x64, broadcasting):
    stack = kx.model.stacked.Stack.of(model("constant"), X, BLANK, WEIGHT, None)
    loss = kx.MarginalLikelihood().bind(stack.model, stack.data, ())
    found = loss.run(type(loss).expand, stack.model).gradient
    slopes = jax.grad(lambda model: kx.MarginalLikelihood()(model, X, BLANK, WEIGHT))(model("constant"))
    parts = slopes.kernel.lengthscale, slopes.outputs.loadings, slopes.outputs.own, slopes.lam, slopes.scale
    assert_allclose(found, np.concatenate([*map(np.ravel, parts), slopes.outputs.noise]), rtol=1e-5)


@pytest.mark.parametrize("y", [Y, BLANK], ids=["complete", "blanks"])
def test_draws_slopes_updates_and_files(y, tmp_path):
    fit, (means, covariance, _) = model("constant").fit(X, y, WEIGHT), oracle(y, "constant")
    sizes = np.sqrt(covariance.diagonal())
    for draws in (fit.sample(0, Z, 1000), fit.paths(0, 1000)(Z)):
        errors = (draws.reshape(1000, -1) - means) / sizes
        assert_allclose(errors.T @ errors / 1000, covariance / np.outer(sizes, sizes), atol=0.25)
    differences = [(fit.predict(Z + step) - fit.predict(Z - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    for variances in (True, False):
        assert_allclose(fit.gradient(Z, variances).mean, np.stack(differences, axis=1), rtol=1e-5)
    grown = model("constant").fit(X[:175], y[:175], WEIGHT[:175]).update(X[175:], y[175:], WEIGHT[175:])
    kx.save([fit, grown], tmp_path / "fits")
    for each in (grown, *kx.load(tmp_path / "fits")):
        assert_allclose([each.predict(Z).ravel(), each.variance(Z).ravel()], [means, sizes**2], rtol=1e-6)


@pytest.mark.parametrize("solver", [kx.ConjugateGradient(1e-10), kx.Eigen(), kx.Nystrom(X)], ids=type)
def test_other_solvers_agree(solver):
    fit = model("constant", solver=solver).fit(X, BLANK, WEIGHT)
    assert_allclose(fit.predict(Z).ravel(), oracle(BLANK, "constant")[0], rtol=1e-5)


def test_a_seldom_measured_output_learns_from_another_in_other_units():
    x = np.linspace(0, 10, 80)
    signal = np.sin(2 * x) + np.cos(3.3 * x)
    y = np.column_stack([signal + 0.05 * rng.normal(size=80), 7e4 - 3e3 * (signal + 0.2 * rng.normal(size=80))])
    y[40:, 1] = np.nan
    result = kx.tune(kx.Ridge(1.0 * kx.RBF(), mean="constant", outputs=kx.Correlated()), x, y)
    tuned, outputs = result.model, result.model.outputs
    assert result.converged and "outputs.loadings" in result.trajectory
    assert np.std(tuned.fit(x, y).predict(x[40:])[:, 1] / 3e3 + signal[40:]) < 0.1
    assert_allclose(np.sqrt(tuned.lam * outputs.noise) * outputs.unit, [0.05, 600], rtol=0.3)
    assert_allclose(kx.MarginalLikelihood()(tuned, x, y), result.loss)


def test_complete_outputs_tune_to_the_optimum_that_the_dense_solver_finds():
    losses = [
        kx.tune(kx.Ridge(1.0 * kx.RBF(), mean="constant", solver=solver, outputs=kx.Correlated(2)), X, Y).loss
        for solver in (kx.Auto(), kx.Cholesky())
    ]
    assert abs(losses[0] - losses[1]) < 0.5


def test_traced_blanks_are_left_out(x64):
    found = jax.jit(lambda y: model("constant").fit(X, y, WEIGHT).predict(Z))(jnp.asarray(BLANK))
    assert_allclose(np.ravel(found), oracle(BLANK, "constant")[0], rtol=1e-7)


@pytest.mark.parametrize(
    ("outputs", "y", "message"),
    [
        (kx.Correlated(4), Y, "rank 4, but y has 3"),
        (kx.Correlated(), Y * [1, np.nan, 1], "no value in column 1"),
        (kx.Correlated(noise=[1.0, 2.0]), Y, "noise has shape"),
        (None, BLANK, "contains NaN"),
    ],
)
def test_bad_input_is_named(outputs, y, message):
    with pytest.raises(ValueError, match=message):
        kx.Ridge(kx.RBF(), outputs=outputs).fit(X, y)


def test_the_regressor_shares_outputs_when_y_has_blanks(tmp_path):
    rng = np.random.default_rng(1)
    points = rng.uniform(0, 4, (700, 2))
    signal = np.sin(2 * points[:, 0]) * np.cos(2 * points[:, 1])
    y = np.column_stack([signal, 5e3 - 300 * signal]) + [0.05, 30] * rng.normal(size=(700, 2))
    table = pd.DataFrame(y[:150]).astype("Float64")
    table.iloc[20:, 1], table.iloc[-1] = pd.NA, pd.NA
    shared, alone = KernelRegressor().fit(points[:150], table), KernelRegressor().fit(points[:20], y[:20, 1])
    errors = np.sqrt(np.mean((shared.predict(points[150:]) - y[150:]) ** 2, axis=0))
    assert errors[1] < 0.5 * np.std(alone.predict(points[150:]) - y[150:, 1])
    low, high = shared.predict_interval(points[150:])
    assert_allclose(np.mean((low < y[150:]) & (y[150:] < high), axis=0), 0.94, atol=0.05)
    summary = shared.summary()
    assert_allclose(summary.error, errors, rtol=0.35)
    assert_allclose(summary.noise, [0.05, 30], rtol=0.35)
    assert np.isfinite(summary.residuals).sum(axis=0).tolist() == [149, 20]
    assert "inform one another" in str(summary) and shared.sample_y(Z, 3).shape == (4, 2, 3)
    assert len(plot.residuals(shared, output=1).collections[0].get_offsets()) <= 20
    kx.save(shared, tmp_path / "model")
    assert np.array_equal(kx.load(tmp_path / "model").predict_interval(Z), shared.predict_interval(Z))


def test_a_rare_output_keeps_its_doubt_and_its_place_in_the_sample(monkeypatch):
    monkeypatch.setattr("kernax.estimators.base.SAMPLE_ROWS", 16)
    y = np.where((np.arange(60) == 59)[:, None] | [True, False], Y[:60, :2], np.nan)
    fitted = KernelRegressor().fit(X[:60], y)
    assert fitted.predict(Z, return_std=True)[1][:, 1].min() > 0.01 * Y[59, 1]
    assert_allclose(fitted.score(X[:60], y), 1 - np.mean((fitted.predict(X[:60]) - y)[:, 0] ** 2) / y[:, 0].var())


def test_a_row_of_blanks_changes_nothing():
    fit = model().fit(X, BLANK)
    assert np.array_equal(fit.update(Z[:1], [[np.nan] * 3]).predict(Z), fit.predict(Z))
