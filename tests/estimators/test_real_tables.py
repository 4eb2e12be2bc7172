"""KernelRegressor on what real tables hold: blanks, skew, counts, wild rows, groups and known errors."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import kernax as kx
from kernax.estimators import KernelRegressor, KernelRidge, job, neighbours
from kernax.estimators.default_kernel import Designer
from kernax.estimators.rows import Rows
from kernax.estimators.standardised import standardise
from kernax.estimators.table import Column
from kernax.objectives.base import expanded_parameters
from kernax.tuning.local import Local, leave_out


def draw(rows, seed=0, columns=3):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (rows, columns))
    return X, np.sin(2 * X[:, 0]) + X[:, 1 % columns], rng


def rmse(predicted, expected):
    return np.sqrt(np.mean((predicted - expected) ** 2))


def coverage_by_fifth(model, X, y):
    low, high = model.predict_interval(X)
    inside = ((low <= y) & (y <= high))[np.argsort(model.predict(X))]
    return inside.reshape(5, -1).mean(axis=1)


Z, TRUTH, _ = draw(2000, 1)


@pytest.mark.parametrize("share", [0.0, 0.2], ids=["none in training", "some in training"])
def test_blanks_widen_the_error_bars_where_they_matter(share):
    X, f, rng = draw(200)
    model = KernelRegressor().fit(
        np.where(rng.random(X.shape) < [0, share, share], np.nan, X), f + 0.1 * rng.normal(size=200)
    )
    assert rmse(model.predict(Z), TRUTH) < 0.1
    whole, needed, idle = (model.predict(np.where(np.arange(3) == c, np.nan, Z), True) for c in (9, 1, 2))
    assert np.median(needed[1]) == pytest.approx(rmse(needed[0], TRUTH), rel=0.3) and np.median(needed[1]) > 0.8
    assert np.median(idle[1]) < 2 * np.median(whole[1]) < 0.3


def test_a_blank_that_fixes_y_is_learnt():
    X, _, rng = draw(150)
    blank = rng.random(150) < 0.6
    model = KernelRegressor().fit(
        np.c_[np.where(blank, np.nan, X[:, 0]), X[:, 1]], ~blank * (50 + 9 * X[:, 0] + rng.normal(size=150))
    )
    assert_allclose(model.predict([[np.nan, 0], [1, 0], [-1, 0]]), [0, 59, 41], atol=1)


@pytest.mark.parametrize("likelihood", ["auto", kx.Bernoulli()], ids=str)
def test_equal_rows_of_a_discrete_table_are_separate_observations(likelihood):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (400, 1))
    y = rng.random(400) < np.where(x[:, 0], 0.9, 0.1)
    model = KernelRegressor(likelihood=likelihood).fit(x, y)
    assert_allclose(model.predict([[0], [1]]), [y[x[:, 0] == 0].mean(), y[x[:, 0] == 1].mean()], atol=0.02)
    assert model.summary().error == pytest.approx(0.3, abs=0.05)


def test_a_stated_link_is_followed_beyond_the_data():
    t = np.arange(40.0)[:, None]
    model = KernelRegressor(kx.Linear(), likelihood=kx.Poisson()).fit(
        t, np.random.default_rng(0).poisson(np.exp(1 + t[:, 0] / 10))
    )
    assert model.predict([[60.0]]) == pytest.approx(np.exp(7), rel=0.15)


def test_a_blank_is_filled_from_the_columns_that_follow_it():
    X, f, rng = draw(150)
    model = KernelRegressor().fit(np.c_[X[:, :2], X[:, 1] + 0.1 * rng.normal(size=150)], f)
    assert rmse(model.predict(np.c_[Z[:, 0], np.full(2000, np.nan), Z[:, 1]]), TRUTH) < 0.15


def test_skewed_targets_get_skewed_intervals_that_hold_throughout():
    X, f, rng = draw(400)
    model = KernelRegressor().fit(X, np.exp(f + 0.5 * rng.normal(size=400)))
    assert coverage_by_fifth(model, Z, np.exp(TRUTH + 0.5 * rng.normal(size=2000))).min() > 0.9
    quantiles = model.predict_quantiles(Z, [0.05, 0.5, 0.95])
    assert_allclose(np.median(quantiles / np.exp(TRUTH[:, None]), axis=0), np.exp([-0.82, 0, 0.82]), rtol=0.15)
    assert quantiles.min() >= 0 and "warp of y" in str(model.summary())


def test_counts_get_whole_quantiles_from_zero_up():
    X, f, rng = draw(300)
    model = KernelRegressor().fit(X, rng.poisson(np.exp(f)))
    quantiles = model.predict_quantiles(Z, [0.025, 0.975])
    assert quantiles.min() == 0 and np.all(quantiles == quantiles.round())
    assert coverage_by_fifth(model, Z, rng.poisson(np.exp(TRUTH))).min() > 0.92


def test_error_bars_follow_the_noise():
    rng, x = np.random.default_rng(0), np.linspace(0, 60, 130)
    noise = np.interp(x, [14, 22, 40, 60], [2, 25, 30, 10])
    y = np.interp(x, [14, 21, 31, 40], [0, -120, 40, 0]) + noise * rng.normal(size=130)
    std = KernelRegressor().fit(x[:, None], y).predict([[7.0], [30.0]], True)[1]
    assert std[0] < 6 and 20 < std[1] < 45


def test_wild_rows_harm_no_other_and_are_named():
    X, f, rng = draw(120)
    model = KernelRegressor().fit(X, f + 0.1 * rng.normal(size=120) + np.bincount([7, 90], [12, 40], 120))
    assert rmse(model.predict(Z), TRUTH) < 0.12 and "row 90, row 7." in " ".join(model.summary().trouble)


def test_with_groups_the_errors_are_for_new_groups():
    def chicks(count, seed):
        rng, day = np.random.default_rng(seed), np.tile(np.arange(10.0), count)
        chick = np.repeat(np.arange(count), 10)
        weight = day * (5 + rng.normal(size=count))[chick] + 0.3 * rng.normal(size=len(day))
        return pd.DataFrame({"day": day, "at birth": rng.normal(size=count)[chick]}), weight, chick

    (X, y, groups), (later, later_y, _) = chicks(30, 0), chicks(200, 1)
    model = KernelRegressor().fit(X, y, groups=groups)
    assert model.summary().error == pytest.approx(error := rmse(model.predict(later), later_y), rel=0.25)
    assert KernelRegressor().fit(X, y).summary().error < error / 3 and "new-group" in str(model.summary())
    assert coverage_by_fifth(model, later, later_y).mean() > 0.88
    assert KernelRegressor(kx.RBF([1.0, 1.0])).fit(X, y, groups=groups).tuning_.loss_name == "KFold"


def test_known_errors_are_believed():
    x, y = np.array([[0.1], [0.2], [0.5], [2]]), [1.48, 2.2, 5.18, 5.62]
    model = KernelRegressor().fit(x, y, y_error=[0.001, 0.01, 0.1, 1])
    assert np.all(np.abs(model.predict(x) - [1.48, 2.2, 5.17, 5.4]) < [0.002, 0.01, 0.05, 0.3])
    X, f, rng = draw(100)
    errors = rng.choice([0.01, 1.0], 100)
    model = KernelRegressor().fit(X, f + errors * rng.normal(size=100), y_error=errors)
    assert rmse(model.predict(Z), TRUTH) < 0.06
    assert_allclose(model.predict(Z[:5], True, sample_weight=1 / 3**2)[1], 3, rtol=0.3)


def test_a_constant_has_no_error():
    assert KernelRegressor().fit(Z[:50], np.full(50, 7.0)).predict(Z[50:60], True)[1].max() < 1e-9
    assert KernelRegressor().fit(Z[:50], np.full(50, 7.0), y_error=0.1).predict(Z[50:60], True)[1].min() >= 0.1


@pytest.mark.parametrize("rounded", [lambda x: x.astype(np.float32), lambda x: x.round(4)], ids=["float32", "4 places"])
def test_rounded_copies_are_copies(rounded):
    X, f, rng = draw(60, columns=1)
    y, index = f + 0.3 * rng.normal(size=60), np.r_[:60, :20]
    expected = KernelRegressor().fit(X[index], y[index]).predict(Z[:, :1], True)
    assert_allclose(
        KernelRegressor().fit(np.r_[X, rounded(X[:20])], y[index]).predict(Z[:, :1], True), expected, atol=1e-3
    )


@pytest.mark.parametrize("name", ["Unnamed: 0", "customer_id"])
def test_the_index_of_a_file_sorted_by_y_is_left_out(name):
    X, f, _ = draw(80)
    model = KernelRegressor().fit(
        pd.DataFrame(X[np.argsort(f)], columns=list("abc")).reset_index(names=name), np.sort(f)
    )
    assert model.score(pd.DataFrame(Z, columns=list("abc")).reset_index(names=name), TRUTH) > 0.97
    assert "a row index, left out" in str(model.summary())


def test_noise_is_never_claimed_as_signal():
    ratios, claims = [], []
    for seed in range(6):
        X, _, rng = draw(1080, seed, columns=8)
        y = rng.standard_t(5, 1080)
        model = KernelRegressor().fit(X[:80], y[:80])
        ratios.append(rmse(model.predict(X[80:]), y[80:]) / rmse(y[:80].mean(), y[80:]))
        claims.append("no better than the mean" in " ".join(model.summary().trouble))
    assert np.mean(ratios) < 1.03 and sum(claims) >= 5


def test_the_correction_for_tuning_is_near_tuning_without_each_row():
    priors, errors = {"kernel": kx.LogNormal(2.0, 1.5), "lam": kx.LogNormal(0.1, 2.0)}, []
    for seed in range(4):
        X, f, rng = draw(50, seed, columns=4)
        y = f + 0.4 * rng.normal(size=50)
        model = kx.tune(kx.Ridge(1.0 * kx.Matern([2.0] * 4), mean="constant"), X, y, priors=priors).model
        fits = (kx.tune(model, X, y, w, priors=priors, starts=0).model.fit(X, y, w) for w in 1 - np.eye(50))
        data = model.observing(X, y, None)[1]
        means = [leave_out(model, data, None, local).mean[:, 0] for local in (None, Local(model, data, priors, ()))]
        errors.append([rmse(mean, y) for mean in (*means, [fit.predict(X[[row]])[0] for row, fit in enumerate(fits)])])
    plain, corrected, true = np.mean(errors, axis=0)
    assert abs(corrected - true) < (true - plain) * 0.6


def test_a_direction_is_learnt_where_there_is_one():
    def function(X):
        return np.sin(3 * (X[:, 0] + X[:, 1] - X[:, 2]))

    X, _, rng = draw(300)
    model = KernelRegressor().fit(X, y := function(X) + 0.1 * rng.normal(size=300))
    assert "learned directions" in model.members_[0].words
    plain = KernelRegressor(solver=kx.Auto()).fit(X, y)
    assert rmse(model.predict(Z), function(Z)) < rmse(plain.predict(Z), function(Z)) / 2


def designs():
    X, f, rng = draw(250, columns=6)
    X[:, 3:] = rng.integers(0, 4, (250, 3))
    columns = tuple(Column(str(index), "numbers" if index < 3 else "categories") for index in range(6))
    inputs, own = standardise(Rows(X, f[:, None], np.ones(250), np.arange(250)), columns, 0)
    designer = Designer(inputs, own, X := inputs.encode(X))
    shrunk, mixed = designer.shrunk(1.0), designer.mixed(designer.warped(designer.free(1.0)), True)
    return X, f, [shrunk.kernel, mixed.kernel, designer.forest_like(shrunk, 1.0).kernel]


@pytest.mark.parametrize("which", [0, 1, 2], ids=["effects", "bent", "laplacian"])
def test_the_table_kernels_closed_forms_are_jaxs(which, x64, broadcasting):
    X, y, kernels = designs()
    model, rng = kx.Ridge(kernels[which], 0.1), np.random.default_rng(0)
    for leaf in expanded_parameters(model):
        leaf.value[...] += 0.1 * rng.random(leaf.value.shape)
    loss = kx.MarginalLikelihood().bind(*model.observing(X, y, None))
    expected = jax.jit(jax.grad(lambda model: kx.MarginalLikelihood()(model, X, y)))(model)
    gradient = np.concatenate([leaf.value.ravel() for leaf in expanded_parameters(expected)])
    assert_allclose(loss.run(type(loss).expand, model).gradient, gradient, rtol=1e-6, atol=1e-8)
    assert np.linalg.eigvalsh(model.kernel(X)).min() > -1e-9


def test_steps_in_several_columns_at_once_are_followed():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1150, 4))
    f = (X[:, 0] > 0) * (X[:, 1] > 0) * 2.0 - (X[:, 1] > 0) * (X[:, 2] > 0)
    y = f[:150] + 0.1 * rng.normal(size=150)
    model, smooth = (KernelRegressor(likelihood=choice).fit(X[:150], y) for choice in ("auto", kx.Gaussian()))
    assert sum(member.share for member in model.members_ if member.words == "Laplacian") > 0.2
    assert rmse(model.predict(X[150:]), f[150:]) < rmse(smooth.predict(X[150:]), f[150:])


def test_a_large_table_carries_its_trials_choices_to_all_the_rows(monkeypatch):
    monkeypatch.setattr(job, "TRIAL_ROWS", 260)
    X, f, rng = draw(600)
    model = KernelRegressor().fit(X, np.exp(f + 0.2 * rng.normal(size=600)))
    assert len(model.members_) == 1 and model.tuning_.rows == 600 and "warp of y" in str(model.summary())
    assert coverage_by_fifth(model, Z, np.exp(TRUTH + 0.2 * rng.normal(size=2000))).min() > 0.9


def few_rows_count_as_many(patch):
    patch.setattr(job, "TRIAL_ROWS", 200)
    for name, value in {"_MOST_TUNED_EXACTLY": 400, "_CENTERS": 100}.items():
        patch.setattr(neighbours, name, value)


def test_a_large_table_with_local_detail_is_tuned_on_every_row_by_neighbours(monkeypatch):
    few_rows_count_as_many(monkeypatch)
    rng = np.random.default_rng(0)
    X, true = rng.uniform(size=(2600, 2)), kx.Ridge(kx.Matern(0.1, 0.5), 0.01)
    y = np.linalg.cholesky(true.kernel(X) + 0.01 * np.eye(2600)) @ rng.normal(size=2600)
    model, best = KernelRegressor().fit(X[:1600], y[:1600]), true.fit(X[:1600], y[:1600])
    summary, (low, high), error = (
        model.summary(),
        model.predict_interval(X[1600:]),
        rmse(model.predict(X[1600:]), y[1600:]),
    )
    assert summary.solver == "Vecchia" and model.tuning_.rows == 1600 and "an approximation" in str(summary)
    assert error < 1.03 * rmse(best.predict(X[1600:]), y[1600:]) and summary.error == pytest.approx(error, rel=0.1)
    assert 0.93 < np.mean((low < y[1600:]) & (y[1600:] < high)) < 0.97


@pytest.mark.parametrize("noise", [1e-3, 2.0])
def test_a_large_smooth_table_is_fitted_exactly(noise, monkeypatch):
    few_rows_count_as_many(monkeypatch)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1200, 5))
    y = np.sin(X).sum(axis=1) + noise * rng.normal(size=1200)
    assert KernelRegressor().fit(X, y).summary().solver == "Cholesky"


@pytest.mark.parametrize("likelihood", [kx.Poisson(), kx.StudentT(), kx.Warped(), kx.Heteroscedastic()], ids=str)
@pytest.mark.parametrize("kernel", [None, kx.RBF()], ids=["default", "given"])
def test_a_stated_likelihood_is_used(likelihood, kernel):
    X, f, rng = draw(60)
    model = KernelRegressor(kernel, likelihood=likelihood).fit(X, rng.poisson(np.exp(f / 2 + 3)))
    assert {type(member.fit.model.likelihood) for member in model.members_} == {type(likelihood)}
    assert model.score(Z, np.exp(TRUTH / 2 + 3)) > 0.6 and model.summary().coverage > 0.85


def test_draws_have_the_quantiles_and_are_correlated():
    X, f, rng = draw(80)
    model, new = (
        KernelRegressor().fit(X, np.exp(f + 0.3 * rng.normal(size=80))),
        np.array([[2.2, 1, 0], [2.21, 1, 0], [0, 0, 0]]),
    )
    for noise in (True, False):
        draws = model.sample_y(new, 4000, noise=noise)
        quantiles = model.predict_quantiles(new, [0.2, 0.8], noise=noise)
        assert_allclose(np.mean(draws[:, :, None] < quantiles[:, None], axis=1), [[0.2, 0.8]] * 3, atol=0.025)
    assert draws.shape == (3, 4000) and stats.spearmanr(draws[0], draws[1]).statistic > 0.95
    assert_array_equal(model.sample_y(new, 2), model.sample_y(new, 2))


TABLE = pd.DataFrame(Z[:60], columns=["a", "b", "c"]).assign(c=lambda table: np.where(table.c > 0, "up", "down"))


def test_columns_are_chosen_by_name_mask_or_position():
    expected = KernelRegressor(kx.RBF().on([0, 2]) + kx.Linear().on([1])).fit(TABLE, TRUTH[:60]).predict(TABLE)
    named = KernelRegressor(kx.RBF().on(["a", "c"]) + kx.Linear().on("b"))
    changed = KernelRegressor(kx.RBF().on([1]) + kx.Linear().on([False, True, False]))
    for model in (named, changed.set_params(kernel__terms__0__columns=[0, 2])):
        assert_allclose(model.fit(TABLE, TRUTH[:60]).predict(TABLE), expected)
    numbers, kernel = TABLE[["a", "b"]], 1.0 * kx.RBF().on("b")
    tuned = kx.tune(kx.Ridge(kernel), numbers, TRUTH[:60]).model
    assert_array_equal(tuned.fit(numbers[["b", "a"]], TRUTH[:60]).coef, tuned.fit(numbers, TRUTH[:60]).coef)
    assert_array_equal(kernel(numbers), kx.RBF()(numbers.b))
    with pytest.raises(ValueError, match="must be a table that has them"):
        kx.Ridge(kernel).fit(Z, TRUTH)
    with pytest.raises(ValueError, match=r"\['z'\] must each name one of"):
        KernelRegressor(kx.RBF().on("z")).fit(TABLE, TRUTH[:60])


def test_a_mixture_keeps_its_components_beside_categories():
    model = KernelRegressor(kx.SpectralMixture(3), frozen="kernel").fit(TABLE.assign(c=list("uvw") * 20), TRUTH[:60])
    assert model.fit_.model.kernel.frequency.shape == (3,)


@pytest.mark.parametrize("estimator", [KernelRegressor(), KernelRidge()], ids=str)
def test_polars_columns_in_another_order_are_refused(estimator):
    table = pl.DataFrame(Z[:30], schema=list("abc"))
    with pytest.raises(ValueError, match="same order"):
        estimator.fit(table, TRUTH[:30]).predict(table.select("b", "a", "c"))


def test_assigned_coefficients_are_used():
    model = KernelRidge(kernel="rbf").fit(Z[:30], TRUTH[:30])
    before, model.dual_coef_ = model.predict(Z[30:40]), 2 * model.dual_coef_
    assert_allclose(model.predict(Z[30:40]), 2 * before)
