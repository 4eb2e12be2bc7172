import gc
import tracemalloc

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import Ridge

import kernax as kx
from kernax.solvers.problem import Trend
from kernax.solvers.rows import Data
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("either_engine")

X, Y, WEIGHT = problems.table()
Z = problems.table(9, seed=1)[0]
MODEL = problems.table_model()
x, y = problems.curve()
z = np.linspace(-3.5, 3.5, 9)
PLAIN = kx.Ridge(kx.RBF(), lam=0.1)


def test_it_is_scikit_learns_gaussian_process():
    fit = PLAIN.fit(x, y)
    reference = GaussianProcessRegressor(kernels.RBF(), alpha=0.1, optimizer=None).fit(x[:, None], y)
    mean, covariance = reference.predict(z[:, None], return_cov=True)
    assert_allclose(fit.coef, reference.alpha_, atol=1e-12)
    assert_allclose(fit.predict(z), mean, atol=1e-12)
    assert_allclose(fit.covariance(z), covariance, atol=1e-12)
    assert_allclose(fit.variance(z, noise=True), np.diag(covariance) + 0.1, atol=1e-12)


@pytest.mark.parametrize(
    ("rows", "settings"), [(40, {}), (300, {"mean": "constant"}), (150, {"solver": kx.Eigen()})], ids=str
)
def test_weights_means_and_outputs_match_the_dense_formulas(rows, settings):
    model, (X, Y, weight) = problems.table_model(**settings), problems.table(rows)
    fit, expected = model.fit(X, Y, weight), oracles.posterior(model, X, Y, Z, weight)
    variance = np.diag(expected.covariance)[:, None]
    assert_allclose(fit.predict(Z), expected.mean, atol=1e-10)
    assert_allclose(fit.coef[weight > 0], expected.coef, atol=1e-10)
    assert np.all(fit.coef[weight == 0] == 0)
    assert_allclose(fit.covariance(Z), expected.covariance[:, :, None] * model.scale, atol=1e-10)
    assert_allclose(fit.variance(Z), variance * model.scale, atol=1e-10)
    assert_allclose(fit.variance(Z, noise=True, sample_weight=4), (variance + 0.05 / 4) * model.scale, atol=1e-10)
    assert fit.report.ok and fit.report.residual < 1e-12 and fit.report.jitter == 0
    assert fit.report.rank == np.count_nonzero(weight)


def test_the_linear_kernel_is_ridge_regression():
    fit = kx.Ridge(kx.Linear(), 0.3, "constant", kx.Cholesky()).fit(X, Y, WEIGHT)
    reference = Ridge(0.3).fit(X, Y, WEIGHT)
    assert_allclose(fit.predict(Z), reference.predict(Z), atol=1e-11)
    assert_allclose(X.T @ fit.coef, reference.coef_.T, atol=1e-11)
    assert_allclose(0.3 * fit.coef, WEIGHT[:, None] * (Y - fit.predict(X)), atol=1e-11)


@given(st.lists(st.integers(0, 3), min_size=20, max_size=20).filter(lambda counts: np.count_nonzero(counts) > 5))
def test_integer_weights_drop_and_repeat_rows(counts):
    weighted = MODEL.fit(X[:20], Y[:20], counts)
    repeated = MODEL.fit(np.repeat(X[:20], counts, axis=0), np.repeat(Y[:20], counts, axis=0))
    assert_allclose(weighted.predict(Z), repeated.predict(Z), atol=1e-9)
    assert_allclose(weighted.variance(Z), repeated.variance(Z), atol=1e-9)


@pytest.mark.parametrize("weight", [1e-20, 4.0, 1e20])
def test_a_scalar_weight_scales_lam(weight):
    fit = problems.table_model(lam=0.05 * weight).fit(X, Y, weight)
    assert_allclose(fit.predict(Z), MODEL.fit(X, Y).predict(Z), atol=1e-10)


def test_a_wild_row_of_weight_zero_changes_nothing():
    wild_X, wild_Y = (np.where(WEIGHT[:, None] > 0, array, 1e12) for array in (X, Y))
    assert_allclose(MODEL.fit(wild_X, wild_Y, WEIGHT).predict(Z), MODEL.fit(X, Y, WEIGHT).predict(Z), atol=1e-10)


@pytest.mark.parametrize("outputs", [(), (1,), (70,)], ids=str)
def test_shapes_follow_y(outputs):
    scales = np.geomspace(1, 1e6, int(np.prod(outputs))).reshape(outputs)
    fit = PLAIN.fit(x, np.multiply.outer(y, scales))
    assert fit.coef.shape == (40, *outputs)
    assert fit.variance(z).shape == (9, *outputs)
    assert fit.covariance(z).shape == (9, 9, *outputs)
    assert fit.sample(0, z, 2).shape == (2, 9, *outputs)
    assert_allclose(fit.predict(z), np.multiply.outer(PLAIN.fit(x, y).predict(z), scales), rtol=1e-10, strict=True)


def test_samples_have_the_posteriors_moments():
    fit, count = MODEL.fit(X, Y), 20_000
    draws, spread = fit.sample(jax.random.key(0), Z, count), np.sqrt(fit.variance(Z))
    assert np.abs((draws.mean(axis=0) - fit.predict(Z)) / spread).max() < 4 / count**0.5
    for output in range(2):
        error = np.cov(draws[..., output].T) - fit.covariance(Z)[..., output]
        assert np.abs(error / np.outer(spread[:, output], spread[:, output])).max() < 6 / count**0.5
    assert_array_equal(fit.sample(0, Z, count), draws)
    with pytest.raises(ValueError, match="count"):
        fit.sample(0, Z, 0)


@pytest.mark.parametrize("lam", [1e-10, 1e-12])
def test_a_tiny_lam_is_as_accurate_as_lapack(lam):
    x, model = np.linspace(-2 * np.pi, 2 * np.pi, 100), kx.Ridge(kx.RBF(1.47), lam)
    fit, expected = model.fit(x, np.sin(x)), oracles.posterior(model, x, np.sin(x), z)
    assert_allclose(fit.predict(z), expected.mean[:, 0], atol=1e-9)
    assert_allclose(fit.variance(z), np.diag(expected.covariance), atol=5e-15)


def test_constant_y_is_predicted_exactly():
    assert_allclose(MODEL.fit(X, np.full_like(Y, 5000.1)).predict(Z), 5000.1, rtol=1e-15)


@pytest.mark.parametrize("value", [0.0, 0.1, 1e9])
def test_a_constant_column_changes_nothing(value):
    padded_X, padded_Z = (np.column_stack([array[:, :2], np.full(len(array), value)]) for array in (X, Z))
    narrow = kx.Ridge(1.5 * kx.RBF([1.0, 2.0]), 0.05, "linear")
    assert_allclose(MODEL.fit(padded_X, Y).predict(padded_Z), oracles.posterior(narrow, X[:, :2], Y, Z[:, :2]).mean)


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_fewer_rows_than_the_mean_has_coefficients(rows):
    fit = MODEL.fit(X[:rows], Y[:rows])
    assert_allclose(fit.predict(X[:9])[:rows], Y[:rows], atol=1e-10)
    assert np.all(np.isfinite(fit.variance(Z)))


def test_a_prediction_does_not_depend_on_the_rows_beside_it():
    fit, beside = MODEL.fit(X, Y), np.vstack([Z[:1], np.full((1, 3), 1e12)])
    assert_allclose(fit.predict(beside)[:1], fit.predict(Z[:1]), rtol=1e-13)
    assert_allclose(fit.variance(beside)[:1], fit.variance(Z[:1]), rtol=1e-11)
    assert_allclose(fit.covariance(beside)[0, 0], fit.variance(Z[:1])[0], rtol=1e-11)


def test_many_rows_are_predicted_in_bounded_memory(compilations):
    fit, many = PLAIN.fit(x, y), np.linspace(-3, 3, 300_000)
    fit.variance(many[:10_000])
    compilations.clear()
    tracemalloc.start()
    variance = fit.variance(many)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * variance.nbytes
    assert compilations == []  # So the device's chunks are as large as for 10,000 rows.
    assert_allclose(variance[-9:], np.diag(oracles.posterior(PLAIN, x, y, many[-9:]).covariance), atol=1e-12)


def test_refits_with_growing_n_reuse_programs_and_memory(compilations):
    x, y = problems.curve(256)
    gc.collect()
    arrays = len(jax.live_arrays())
    for rows in range(1, 257):
        kx.Ridge(kx.RBF(1 + rows / 100), lam=0.1).fit(x[:rows], y[:rows]).predict(z)
    gc.collect()
    assert len(compilations) <= 6
    assert len(jax.live_arrays()) <= arrays + 6


def test_the_trend_takes_weights_that_stay_on_a_device():
    data = Data(np.zeros((3, 1)), np.array([[1.0], [2.0], [3.0]]), jax.numpy.array([0.0, 5.0, 1.0]))
    assert Trend.of("constant", data).offset == [2.0]
