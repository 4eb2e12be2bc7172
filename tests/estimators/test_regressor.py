"""KernelRegressor on tables as users hold them, and on inputs that break other libraries.

Most tests use 60 or 120 rows and one output, whose programs scikit-learn's checks compile anyway.
"""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import PredefinedSplit

import kernax as kx
from kernax.estimators import KernelRegressor, base, job
from kernax.estimators.table_matern import TableMatern
from kernax.solvers import planner
from kernax.tuning.result import Record
from tests import oracles

NOISE = 0.1


def truth(X):
    return np.sin(2 * X[:, 0]) + X[:, 1]


def draw(rows, seed=0, columns=3, noise=NOISE):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-2, 2, (rows, columns))
    return X, truth(X) + noise * rng.normal(size=rows)


def rmse(predicted, expected):
    return np.sqrt(np.mean((predicted - expected) ** 2, axis=0))


def covered(model, X, y):
    low, high = model.predict_interval(X)
    return np.mean((low <= y) & (y <= high), axis=0)


X, y = draw(60)
Z, z = draw(500, seed=1)


@pytest.fixture(scope="module")
def model():
    return KernelRegressor().fit(X, y)


def test_intervals_are_for_new_observations(model):
    mean, std = model.predict(Z, return_std=True)
    assert rmse(mean, truth(Z)) < NOISE
    assert 0.92 <= np.mean([covered(KernelRegressor().fit(*draw(60, seed)), Z, z) for seed in range(2, 12)]) <= 0.98
    model = KernelRegressor(kx.Matern([1.0] * 3)).fit(X, y)
    (mean, std), own, noise = model.predict(Z, True), model.predict(Z, True, noise=False)[1], model.summary().noise
    assert_allclose(std**2, own**2 + noise**2)
    assert_allclose(model.predict(Z, True, sample_weight=4.0)[1] ** 2, own**2 + noise**2 / 4)
    assert_allclose(
        model.predict_interval(Z, 0.5, noise=False), [mean - 0.67449 * own, mean + 0.67449 * own], atol=1e-6
    )
    with pytest.raises(ValueError, match="coverage must be between 0 and 1"):
        model.predict_interval(Z, 95)


@pytest.mark.parametrize(
    ("scale", "shift"), [([1e-5, -20, 1e5], [1e-4, 300, 1e6]), (900, 1.7e9), (1e200, 0)], ids=["mixed", "unix", "huge"]
)
def test_units_change_nothing(model, scale, shift):
    mean, std = KernelRegressor().fit(X * scale + shift, 5000 + 30 * y).predict(Z * scale + shift, return_std=True)
    assert_allclose([(mean - 5000) / 30, std / 30], model.predict(Z, return_std=True), atol=1e-4)


def test_float32_far_from_zero_is_as_good_as_without_the_offset():
    far, later = ((500.5 + rows / 4).astype(np.float32) for rows in (X, Z))
    expected = KernelRegressor().fit(far - 500, y).predict(later - 500)
    assert_allclose(KernelRegressor().fit(far, y).predict(later), expected, atol=1e-6)


@pytest.mark.parametrize(
    "held",
    [
        np.ndarray.tolist,
        lambda a: a.astype(int),
        lambda a: a.astype(np.float32),
        np.asfortranarray,
        lambda a: np.broadcast_to(a, a.shape),
        jnp.asarray,
        lambda a: pd.DataFrame(a).squeeze().set_axis(range(len(a), 0, -1)),
        lambda a: pl.DataFrame(a) if a.ndim == 2 else pl.Series(a),
    ],
    ids=["lists", "integers", "float32", "fortran", "read-only", "jax", "pandas", "polars"],
)
def test_containers_change_nothing(held):
    inputs, targets = np.round(10 * X), np.round(10 * y)
    expected = KernelRegressor().fit(inputs, targets).predict(inputs)
    assert_allclose(KernelRegressor().fit(held(inputs), held(targets)).predict(held(inputs)), expected, atol=1e-8)


def test_booleans_are_zeros_and_ones():
    expected = KernelRegressor().fit(1.0 * (X > 0), y).predict(1.0 * (Z > 0))
    assert_array_equal(KernelRegressor().fit(X > 0, y).predict(Z > 0), expected)


def test_a_mixed_table_with_an_unseen_category():
    effects = {"north": 0.0, "south": 2.0, "west": 4.0}

    def table(rows):
        region = np.array(list(effects))[np.digitize(rows[:, 2], [-0.7, 0.7])]
        when = pd.Timestamp("2024-01-01") + pd.to_timedelta(rows[:, 0], "h")
        return pd.DataFrame({"when": when, "size": rows[:, 1], "region": region}), np.array(
            [effects[r] for r in region]
        )

    (train, offsets), (test, later_offsets) = table(X), table(Z)
    fitted = KernelRegressor().fit(train, y + offsets)
    assert rmse(fitted.predict(test), truth(Z) + later_offsets) < 0.15
    mean, std = fitted.predict(test.assign(region="east"), return_std=True)
    assert np.all(np.abs(mean - truth(Z) - 2) < 1) and std.min() > 1
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(test[["size", "when", "region"]])


def test_the_table_kernel_is_a_matern_on_indicators():
    kernel = TableMatern([2.0, 3.0], 1.5, groups=(0, 1, 1), categorical=(0,))
    rows = np.column_stack([np.arange(60) % 3, X[:, 1:]])
    expected = oracles.gram(
        kx.Matern([2, 2, 2, 18**0.5, 18**0.5], 1.5), np.hstack([np.eye(3)[np.arange(60) % 3], X[:, 1:]])
    )
    assert_allclose(kernel(rows), expected, atol=1e-12)
    assert np.linalg.eigvalsh(kernel(rows)).min() > -1e-12


def test_a_larger_table_gets_a_second_term_for_fine_structure():
    def function(X):
        return 3 * np.sin(X[:, 0]) + 0.3 * np.sin(12 * X[:, 1])

    (inputs, targets), later = draw(250, columns=2), Z[:, :2]
    fitted = KernelRegressor().fit(inputs, function(inputs) + (targets - truth(inputs)) / 2)
    assert len(fitted.fit_.model.kernel.terms) == 2 and rmse(fitted.predict(later), function(later)) < NOISE / 2


def test_a_squared_linear_kernel_has_sound_error_bars_at_its_own_rows():
    targets = X[:10, 0] * X[:10, 1]
    mean, std = KernelRegressor(kx.Linear() ** 2).fit(X[:10], targets).predict(X[:10], True, noise=False)
    assert_allclose(mean, targets, atol=1e-6)
    assert np.all((std >= 0) & (std < 1e-3))


def test_hundreds_of_columns_do_not_overfit():
    (inputs, targets), (later, later_targets) = draw(60, columns=300), draw(500, 1, columns=300)
    fitted = KernelRegressor().fit(inputs, targets)
    assert rmse(fitted.predict(later), truth(later)) < 0.15 and covered(fitted, later, later_targets) > 0.9
    assert "shared by 298 columns" in str(fitted.summary())


def test_repeated_rows_do_not_fool_the_tuning():
    inputs, targets = draw(120, noise=0.3)
    later, later_targets = draw(500, 1, noise=0.3)
    index = np.r_[:120, :30]
    plain, repeated = KernelRegressor().fit(inputs, targets), KernelRegressor().fit(inputs[index], targets[index])
    assert rmse(repeated.predict(later), later_targets) < 1.05 * rmse(plain.predict(later), later_targets)
    assert covered(repeated, later, later_targets) == pytest.approx(covered(plain, later, later_targets), abs=0.03)
    assert "120 after merging" in str(repeated.summary())


def test_weights_drop_and_repeat_rows(model):
    weight = np.arange(60) % 3
    expected = KernelRegressor().fit(X.repeat(weight, axis=0), y.repeat(weight)).predict(Z, True)
    wild = np.where(weight == 0, 1e9, y)
    assert_allclose(KernelRegressor().fit(X, wild, weight).predict(Z, True), expected, atol=1e-9)
    assert_allclose(KernelRegressor().fit(X, y, 7.0).predict(Z, True), model.predict(Z, True), atol=1e-9)


@pytest.mark.parametrize("function", [truth, lambda X: X[:, 0] + 2 * X[:, 1]], ids=["curved", "linear"])
def test_noise_free_targets_converge_without_alarm(function):
    inputs = draw(120)[0]
    fitted = KernelRegressor().fit(inputs, function(inputs))
    summary = fitted.summary()
    assert summary.converged and summary.trouble == () and summary.noise < 1e-2
    assert rmse(fitted.predict(Z), function(Z)) < 0.01 and fitted.predict(inputs, True, noise=False)[1].min() >= 0


def test_degenerate_tables_get_sensible_answers(model):
    for inputs, targets in ((X, np.full(60, 7.0)), (X[:1], [7.0])):
        fitted = KernelRegressor().fit(inputs, targets)
        mean, std = fitted.predict(Z, return_std=True)
        assert_allclose(mean, 7.0)
        assert np.isfinite(std).all() and "nothing to learn" in fitted.summary().trouble[0]
    mean, std = KernelRegressor().fit(np.ones((60, 2)), y).predict(Z[:, :2], return_std=True)
    assert_allclose(mean, y.mean())
    assert_allclose(std, y.std(), rtol=0.1)
    with_constant = KernelRegressor().fit(np.insert(X, 1, 5.0, axis=1), y)
    assert_allclose(with_constant.predict(np.insert(Z, 1, 6.0, axis=1)), model.predict(Z), atol=1e-9)
    assert np.isfinite(KernelRegressor().fit(X[:2], y[:2]).predict(Z, return_std=True)).all()


def test_a_wild_row_harms_no_other(model):
    assert_allclose(model.predict(np.vstack([Z[:1], np.full(3, 1e12)]))[:1], model.predict(Z[:1]), rtol=1e-10)
    spoiled = X.copy()
    spoiled[0, 0] = 1e12
    assert rmse(KernelRegressor().fit(spoiled, y).predict(Z), truth(Z)) < 0.1


def test_memory_does_not_grow_with_the_kernel_values_of_rows_to_predict(model):
    rows = np.tile(Z, (600, 1))
    expected = model.predict(Z, return_std=True)
    tracemalloc.start()
    mean, std = model.predict(rows, return_std=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * rows.nbytes
    assert_allclose([mean[-500:], std[-500:]], expected)


def test_shapes_and_error_bars_follow_each_output(model):
    assert_allclose(KernelRegressor().fit(X, y[:, None]).predict(Z, True), np.array(model.predict(Z, True))[..., None])

    def outputs(y):
        return np.column_stack([y, 1e6 * y, 5 - y, 1e-6 * y, 0 * y + 3])

    mean, std = KernelRegressor().fit(X, outputs(y)).predict(Z, return_std=True)
    assert np.all(rmse(mean, outputs(truth(Z))) <= NOISE * np.array([1, 1e6, 1, 1e-6, 0]))
    alone = KernelRegressor(solver=kx.Auto()).fit(X, y)
    assert_allclose(std[:, :4], alone.predict(Z, True)[1][:, None] * [1, 1e6, 1, 1e-6], rtol=0.15)
    assert std[:, 4].max() < 1e-6
    few = KernelRegressor().fit(X[:4], outputs(y[:4]))
    assert np.shape(few.predict(Z, True)) == (2, 500, 5) and few.summary().standardized_residuals.shape == (4, 5)


def test_growing_tables_compile_nothing_new(model, compilations):
    for rows in range(30, 60):
        KernelRegressor().fit(X[:rows, : 1 + rows % 3], y[:rows])
    assert compilations == []


def test_a_given_kernel_is_read_in_the_users_units():
    inputs, targets = 1000 * X, 5000 + 30 * y
    fitted = KernelRegressor(kx.RBF(1500.0), frozen=["*.lengthscale"]).fit(inputs, targets)
    tuned = fitted.fit_.model
    gram = oracles.gram(tuned.kernel.factors[1].value * kx.RBF(1500.0), inputs)
    bordered = np.block([[gram + tuned.lam * np.eye(60), np.ones((60, 1))], [np.ones(60), 0]])
    *alpha, level = np.linalg.solve(bordered, np.append(targets, 0))
    assert_allclose(fitted.predict(inputs), gram @ alpha + level, rtol=1e-9)
    assert np.sqrt(tuned.lam) == pytest.approx(3, rel=0.5)


def test_objectives_are_given_in_the_users_units_and_rows(monkeypatch):
    seen = {}

    def tune(model, X, y, weight, *, objective, **options):
        seen.update(X=X, y=y, objective=objective)
        return kx.TuneResult(model, 0.0, "", len(X), True, "", np.zeros(1), {}, 0)

    monkeypatch.setattr(job, "tune", tune)
    index = np.r_[:5, :55]
    inputs, targets, folds = 1000 * X[index], 5000 + y[index], index % 3
    KernelRegressor(objective=kx.Holdout(inputs[:1], targets[:1])).fit(inputs, targets)
    held = seen["objective"].validation
    assert np.hstack([held.X, held.y])[0].tolist() in np.column_stack([seen["X"], seen["y"]]).tolist()
    for objective in (kx.KFold(groups=folds), kx.KFold(PredefinedSplit(folds))):
        KernelRegressor(objective=objective).fit(inputs, targets)
        groups, expected = np.array(seen["objective"].groups), np.argsort(X[:55, 0]) % 3
        assert_array_equal(groups[:, None] == groups, expected[:, None] == expected)
    KernelRegressor(objective=lambda model, X, y: 0.0).fit(inputs, targets)
    assert_array_equal(seen["y"], 5000 + y[:55])


def test_one_lengthscale_is_cross_validated_only_where_the_likelihood_misjudges_it():
    inputs, targets = draw(300, columns=6)
    drawn = np.random.default_rng(0).multivariate_normal(np.zeros(300), kx.RBF(3.0)(inputs) + 0.01 * np.eye(300))
    assert KernelRegressor(kx.RBF()).fit(inputs, drawn).tuning_.loss_name == "MarginalLikelihood"
    assert KernelRegressor(kx.Laplacian()).fit(inputs, targets).tuning_.loss_name == "LeaveOneOut"
    assert KernelRegressor(kx.Laplacian([1.0] * 6)).fit(inputs, targets).tuning_.loss_name == "MarginalLikelihood"


def test_past_the_exact_limit_the_fit_is_nystroms_and_says_so(monkeypatch):
    for name, value in {"MOST_EXACT_ROWS": 100, "_FEWEST_CENTERS": 64, "_MOST_CENTERS": 64}.items():
        monkeypatch.setattr(planner, name, value)
    monkeypatch.setattr(base, "SAMPLE_ROWS", 60)
    monkeypatch.setattr(job, "TRIAL_ROWS", 50)
    monkeypatch.setattr(KernelRegressor, "_max_rows", 50)
    fitted = KernelRegressor().fit(*draw(120))
    summary = fitted.summary()
    assert (fitted.tuning_.loss_name, fitted.tuning_.rows) == ("mean squared error on 12 held-out rows", 108)
    assert summary.solver == "Nystrom" and "an approximation" in str(summary) and "60 random rows" in str(summary)
    assert rmse(fitted.predict(Z), truth(Z)) < 0.06


def test_given_centres_are_in_the_users_units(model):
    fitted = KernelRegressor(solver=kx.Nystrom(1000 * X)).fit(1000 * X, y)
    assert_allclose(fitted.predict(1000 * Z), model.predict(Z), atol=NOISE / 10)


def test_a_problem_too_large_for_the_chosen_solver_is_refused_before_tuning(monkeypatch):
    monkeypatch.setattr(job, "tune", None)
    with pytest.raises(kx.TooLargeError, match=r"needs [\d,.]+ GB.*Nystrom"):
        KernelRegressor(solver=kx.Cholesky()).fit(*draw(600_000, columns=2))


def test_ctrl_c_leaves_the_best_model_so_far(monkeypatch):
    def tick(record, tick=Record.tick):
        tick(record)
        if record.evaluations == 15:
            raise KeyboardInterrupt

    monkeypatch.setattr(Record, "tick", tick)
    estimator = KernelRegressor()
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, y)
    assert estimator.tuning_.evaluations == 15 and estimator.score(Z, z) > 0.9
    assert "Interrupted" in estimator.summary().trouble[0]


def spoiled(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"likelihood": "normal"}, (X, y), 'likelihood must be "auto" or'),
        ({"likelihood": kx.Poisson()}, (X, y), "Poisson needs y in"),
        ({}, (pd.DataFrame(X), pd.Series(y)[::-1]), "y has the index of X in another order"),
        ({}, (spoiled(X, (5, 2), np.inf), y), "X contains infinity at row 5, column 2"),
        ({}, (X, spoiled(y, 6, np.nan)), "y contains NaN at row 6"),
        ({}, (X, y[1:]), "y has 59 rows, but X has 60"),
        ({}, (X[:0], y[:0]), "X has no rows"),
        ({}, (pd.DataFrame(X[:0]), y[:0]), "X has no rows"),
        ({}, (X[:, 0], y), "Reshape your data"),
        ({}, (X, y, spoiled(np.ones(60), 7, -1)), "sample_weight is negative at row 7"),
        ({"kernel": kx.RBF([1.0, 2.0])}, (X, y), "lengthscale has shape .2,., but its inputs have 3 columns"),
        ({"kernel": "rbf"}, (X, y), "kernel must be None or a kernax kernel"),
        ({"solver": "cholesky"}, (X, y), "solver must be a kernax solver"),
        ({"objective": "loo"}, (X, y), "objective must be a loss"),
        ({"objective": kx.Holdout(Z[:, :2], z)}, (X, y), "X_val has 2 columns, but X has 3"),
        (
            {"objective": kx.Holdout(pd.DataFrame(Z, columns=list("cba")), z)},
            (pd.DataFrame(X, columns=list("abc")), y),
            "X_val",
        ),
        ({"frozen": "*.period"}, (X, y), "frozen: '\\*.period' matches no parameter"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_leaves_no_old_model(settings, arguments, message):
    estimator = KernelRegressor().fit(X, y).set_params(**settings)
    with pytest.raises(ValueError, match=message):
        estimator.fit(*arguments)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
