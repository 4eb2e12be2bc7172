import copy

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import kernax as kx

rng = np.random.default_rng(0)
X, Z = rng.uniform(0, 4, (2300, 2)), rng.uniform(0, 4, (6, 2))
Y = np.sin(X[:, 0]) * X[:, 1] + 100 + 0.1 * rng.normal(size=len(X))
WEIGHT = rng.uniform(0.5, 2, len(X)) * (rng.random(len(X)) > 0.05)
MODEL = kx.Ridge(2.0 * kx.Matern([1.0, 2.0]), 0.01, "linear")


def assert_same(fit, other, Z=Z, atol=1e-9):
    assert fit.rows == other.rows
    assert_allclose([fit.predict(Z), fit.variance(Z)], [other.predict(Z), other.variance(Z)], rtol=0, atol=atol)


def test_thousands_of_updates_equal_a_refit():
    model = kx.Ridge(2.0 * kx.RBF(), 1e-4, "constant")
    fit = model.fit(X[:1], Y[:1])
    for row in range(1, 2100):
        fit = fit.update(X[row : row + 1], Y[row : row + 1])
    assert_same(fit, model.fit(X[:2100], Y[:2100]), atol=1e-8)


@given(st.lists(st.integers(1, 40), min_size=2, max_size=5), st.sampled_from(["zero", "constant", "linear"]))
def test_any_split_into_batches_equals_a_refit(sizes, mean):
    model, ends = kx.Ridge(MODEL.kernel, 0.01, mean), np.cumsum(sizes) + 4
    fit = first = model.fit(X[: ends[0]], Y[: ends[0]], WEIGHT[: ends[0]])
    before = first.predict(Z)
    for rows in map(slice, ends[:-1], ends[1:], strict=True):
        fit = fit.update(X[rows], Y[rows], WEIGHT[rows])
    whole = model.fit(X[: ends[-1]], Y[: ends[-1]], WEIGHT[: ends[-1]])
    assert_same(fit, whole)
    assert_allclose(fit.coef, whole.coef, atol=1e-7)
    assert np.array_equal(first.predict(Z), before)


def test_a_large_factor_is_extended_and_two_updates_of_one_fit_stay_apart(either_engine):
    base = MODEL.fit(X[:1100], Y[:1100]).update(X[1100:1101], Y[1100:1101])
    branches = {row: base.update(X[row : row + 1], Y[row : row + 1]) for row in (1101, 1200)}
    for row, fit in branches.items():
        assert fit.cache.base is base.cache.base
        assert_same(fit, MODEL.fit(X[np.r_[:1101, row]], Y[np.r_[:1101, row]]))


@pytest.mark.parametrize(
    "model",
    [
        kx.Ridge(kx.Polynomial(2), 0.1, "constant", kx.Primal()),
        kx.Ridge(kx.Matern(), 0.1, "constant", kx.StateSpace()),
        kx.Ridge(kx.Matern(), 0.1, "constant", kx.Vecchia(5)),
        kx.Ridge(kx.Matern(), 0.1, "constant", kx.Eigen()),
        kx.Ridge(kx.Matern(), 0.1, "constant", kx.ConjugateGradient(1e-11)),
        kx.Ridge(kx.RBF().after(jax.numpy.sin), 0.1, lambda x: 100 + x[0]),
        kx.Ridge(kx.RBF(), 0.1, "constant", likelihood=kx.Heteroscedastic(lambda x: x[0])),
    ],
    ids=["Primal", "StateSpace", "Vecchia", "Eigen", "ConjugateGradient", "functions", "Heteroscedastic"],
)
def test_every_kind_of_fit_updates(model):
    x, y = X[:40, 0], np.column_stack([Y, 2 * Y])[:40]
    fit = model.fit(x[:30], y[:30]).update(x[30:31], y[30:31]).update(x[31:], y[31:])
    assert_same(fit, model.fit(x, y), Z[:, 0], 1e-7)


def test_a_repeated_row_without_noise_and_a_mean_that_was_not_yet_fixed():
    for model, rows in ((kx.Ridge(kx.Matern(), 0.0), [0, 1, 2, 1, 3]), (MODEL, [0, 1, 2, 3, 4])):
        fit = model.fit(X[:2], Y[:2])
        for row in rows[2:]:
            fit = fit.update(X[[row]], Y[[row]])
        assert_same(fit, model.fit(X[rows], Y[rows]), atol=1e-8)


def test_updates_and_refits_at_one_capacity_reuse_a_callers_program(x64):
    traces = []

    @jax.jit
    def score(fit):
        traces.append(1)
        return fit.predict(Z) + fit.variance(Z)

    fit = MODEL.fit(X[:10], Y[:10]).with_capacity(64)
    for rows in range(11, 15):
        fit, again = fit.update(X[rows - 1 : rows], Y[rows - 1 : rows]), MODEL.fit(X[:rows], Y[:rows])
        for each in (fit, again.with_capacity(64), copy.deepcopy(fit)):
            assert_allclose(score(each), again.predict(Z) + again.variance(Z), rtol=1e-10)
    assert len(traces) == 1


@pytest.mark.parametrize("model", [MODEL, kx.Ridge(kx.Polynomial(2), 0.1, solver=kx.Primal())], ids=["dual", "primal"])
def test_a_scan_carries_the_fit(model, x64):
    def step(fit, row):
        return fit.update(row[0][None], row[1][None]), None

    fit = jax.lax.scan(step, model.fit(X[:10], Y[:10]).with_capacity(30), (X[10:30], Y[10:30]))[0]
    assert_same(fit, model.fit(X[:30], Y[:30]), atol=1e-8)


def test_a_traced_update_past_the_capacity_is_not_silent(x64):
    fit = jax.jit(lambda fit: fit.update(X[10:13], Y[10:13]))(MODEL.fit(X[:10], Y[:10]).with_capacity(12))
    assert not fit.report.ok and np.isnan(jax.jit(lambda fit: fit.predict(Z))(fit)).all()


def test_an_update_has_the_derivatives_of_a_refit(x64):
    def score(values, by_update):
        model, x = kx.Ridge(kx.RBF(values[2]), 0.1, "constant"), values[None, :2]
        if by_update:
            fit = model.fit(X[:9], Y[:9]).update(x, Y[9:10])
        else:
            fit = model.fit(jax.numpy.vstack([X[:9], x]), Y[:10])
        return (fit.predict(Z) + fit.variance(Z)).sum()

    slopes = [jax.jit(jax.grad(score), static_argnums=1)(np.array([1.0, 2.0, 1.5]), way) for way in (True, False)]
    assert_allclose(*slopes, rtol=1e-8)


def test_an_updated_fit_is_saved_without_its_spare_room(tmp_path):
    kx.save(MODEL.fit(X[:10], Y[:10]).update(X[10:12], Y[10:12]), tmp_path / "fit")
    loaded = kx.load(tmp_path / "fit")
    assert loaded.input_shape == (12, 2)
    assert_same(loaded.update(X[12:14], Y[12:14]), MODEL.fit(X[:14], Y[:14]))


def test_bad_updates_are_named():
    fit = MODEL.fit(X[:10], Y[:10])
    for call, message in [
        (lambda: fit.update(X[0], Y[:1]), r"pass X\[None\]"),
        (lambda: fit.update(X[:1], [[1.0, 2.0]]), "2 outputs"),
        (lambda: fit.update(X[:1], [np.nan]), "NaN"),
        (lambda: fit.update(X[:1], Y[:1], gradients=X[:1]), "without gradients"),
        (lambda: fit.with_capacity(9), "at least"),
        (lambda: kx.Ridge(kx.RBF(), likelihood=kx.Poisson()).fit([0, 1], [1, 2]).update([2], [3]), "Fit again"),
        (lambda: kx.Ridge(kx.RBF(), solver=kx.Nystrom(5)).fit(X[:10], Y[:10]).update(X[:1], Y[:1]), "Cholesky"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_kernel_of_low_rank_without_noise_stays_the_least_squares_fit():
    x, model = X[:30, 0], kx.Ridge(kx.Polynomial(4), 0.0, solver=kx.Eigen())
    fit = model.fit(x[:3], Y[:3])
    for row in range(3, 30):
        fit = fit.update(x[[row]], Y[[row]])
    assert_allclose(fit.predict(x), np.polyval(np.polyfit(x, Y[:30], 4), x), atol=1e-3)


def test_a_traced_update_of_a_mean_that_is_not_yet_fixed_is_not_silent(x64):
    assert not jax.jit(lambda fit: fit.update(X[2:9], Y[2:9]))(MODEL.fit(X[:2], Y[:2])).report.ok


def test_rows_of_no_weight_change_nothing_and_heavy_ones_leave_float32():
    fit = MODEL.fit(X[:10], Y[:10])
    assert_allclose(fit.update(X[10:11], Y[10:11], 0.0).predict(Z), fit.predict(Z))
    model, weight = kx.Ridge(kx.RBF(), 0.01, "constant", dtype=np.float32), np.repeat([1, 1e4], 15)
    grown = model.fit(X[:15], Y[:15]).update(X[15:30], Y[15:30], 1e4)
    assert_allclose(grown.variance(X[:30]), model.fit(X[:30], Y[:30], weight).variance(X[:30]), rtol=1e-4)
