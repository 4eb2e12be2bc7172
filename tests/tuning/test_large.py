"""Tuning past `max_rows`, and tuning Nyström's centres."""

import numpy as np
import pytest

import kernax as kx
from kernax.parameters import replace
from kernax.solvers.rows import Data
from tests import oracles

rng = np.random.default_rng(0)
x = rng.uniform(0, 10, 500)
y = np.sin(x) + 0.2 * rng.normal(size=500)
grid = np.linspace(0, 10, 60)


@pytest.mark.parametrize("solver", [kx.Auto(), kx.ConjugateGradient(), kx.Nystrom(30)], ids=lambda s: type(s).__name__)
def test_a_subset_then_all_rows_give_a_good_calibrated_model(solver):
    result = kx.tune(kx.Ridge(1.0 * kx.RBF(), solver=solver), x, y, max_rows=60)
    assert (result.loss_name, result.rows) == ("mean squared error on 50 held-out rows", 450)
    fit = result.model.fit(x, y)
    assert np.sqrt(np.mean((fit.predict(grid) - np.sin(grid)) ** 2)) < 0.05
    np.testing.assert_allclose(np.sqrt(fit.variance(grid, noise=True)), 0.2, rtol=0.15)


def test_up_to_twice_the_subset_every_parameter_is_refined_on_all_rows():
    model, weight = kx.Ridge(1.0 * kx.RBF()), np.arange(130) >= 10
    best, result = (kx.tune(model, x[:130], y[:130], weight, max_rows=rows) for rows in (120, 60))
    assert (result.loss_name, result.rows) == ("MarginalLikelihood", 120)
    np.testing.assert_allclose(result.loss, oracles.likelihood(result.model, x[10:130], y[10:130]), rtol=1e-9)
    assert result.loss < best.loss + 0.003 * 120


def staged(*arguments, **options):
    return kx.tune(kx.Ridge(1.0 * kx.RBF()), *arguments or (x, y), max_rows=60, **options)


def test_rows_of_weight_zero_are_not_counted_for_holding_out():
    result = staged(np.tile(x, 2), np.tile(y, 2), np.arange(1000) < 500)
    assert (result.loss_name, result.rows) == ("mean squared error on 50 held-out rows", 450)


def test_a_group_that_is_most_of_the_rows_is_not_held_out():
    data, objective = Data.checked(x, y, None)[0], kx.KFold(groups=np.maximum(np.arange(500) // 10, 45))
    for seed in range(5):
        assert objective.rows_to_hold_out(data, 50, np.random.default_rng(seed)).tolist() == list(range(460, 500))


def test_the_scale_of_the_weights_is_absorbed_by_lam():
    plain, heavy = staged().model, staged(x, y, 1e50).model
    np.testing.assert_allclose(heavy.lam * heavy.scale / 1e50, plain.lam * plain.scale, rtol=0.05)


@pytest.mark.parametrize(
    "options",
    [{"priors": {"lam": kx.LogNormal(1.0, 1e-3)}}, {"bounds": {"lam": (1.0, 2.0)}}, {"max_steps": 0, "starts": 0}],
    ids=["prior", "bounds", "no steps"],
)
def test_what_was_asked_of_the_noise_holds_at_full_size(options):
    model = staged(**options).model
    np.testing.assert_allclose([model.lam, model.scale], 1.0, rtol=0.01)


def test_a_frozen_amplitude_is_not_moved_by_way_of_scale():
    assert staged(frozen="*.value").model.scale == 1


def test_nystrom_without_variances_is_tuned_on_a_holdout_set():
    model = kx.Ridge(1.0 * kx.RBF(), solver=kx.Nystrom(30, variances=False))
    result = kx.tune(model, x[:60], y[:60], objective=kx.Holdout(grid, np.sin(grid)), starts=0, max_steps=0)
    fit = replace(result.model, solver=kx.Nystrom(30)).fit(x[:60], y[:60])
    np.testing.assert_allclose(np.mean((fit.predict(grid) - np.sin(grid)) ** 2 / fit.variance(grid, True)), 1)


def test_with_lam_frozen_the_loss_is_the_subsets_and_says_so():
    result = kx.tune(kx.Ridge(1.0 * kx.RBF(), lam=0.04), x, y, max_rows=60, frozen="lam")
    assert (result.loss_name, result.rows, result.model.lam) == ("MarginalLikelihood on a random 60 rows", 60, 0.04)


def test_a_holdout_set_judges_lam_at_full_size():
    objective = kx.Holdout(grid, np.where(grid < 9, np.sin(grid), 1e200), grid < 9)
    result = kx.tune(kx.Ridge(1.0 * kx.RBF()), x, y, objective=objective, max_rows=60)
    assert result.rows == 500
    np.testing.assert_allclose(result.loss, objective(result.model, x, y), rtol=1e-8)


def test_centres_spread_out_to_cover_the_data():
    model = kx.Ridge(1.0 * kx.RBF(), solver=kx.Nystrom(np.linspace(3, 6, 8)))
    moved, fixed = (kx.tune(model, x[:60], y[:60], frozen=frozen) for frozen in ((), "solver"))
    np.testing.assert_array_equal(fixed.model.solver.centers, model.solver.centers)
    assert moved.loss < fixed.loss - 1
    assert np.ptp(moved.model.solver.centers) > 6


def test_negligible_noise_is_not_tuned_again():
    rough = np.abs(x - 5.01) ** 0.5
    result = kx.tune(kx.Ridge(1.0 * kx.Matern(nu=0.5)), x, rough, max_rows=60)
    assert result.loss_name == "MarginalLikelihood on a random 60 rows"
