import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import model_selection
from sklearn.kernel_ridge import KernelRidge

import kernax as kx
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("either_engine")

X, Y, WEIGHT = problems.table()
VALIDATION = problems.table(20, seed=1)
GROUPS = np.random.default_rng(0).permutation(np.repeat(list("abcdef"), [1, 2, 2, 5, 9, 21]))
MODEL = problems.table_model()
x, y = problems.curve()
PLAIN = kx.Ridge(kx.RBF(), lam=0.1)


def absolute_error(predictions, targets):
    return jnp.abs(predictions - targets)


def by_refits(score, labels):
    return lambda model, *data: oracles.score(score, model, *oracles.refits(model, *data, labels))


def on_validation(score):
    return lambda model, *data: oracles.score(score, model, *oracles.held_out(model, *data, *VALIDATION))


CASES = {
    "leave-one-out": (kx.LeaveOneOut(), by_refits("squared_error", np.arange(40))),
    "leave-one-out density": (kx.LeaveOneOut("log_density"), by_refits("log_density", np.arange(40))),
    "groups density": (kx.KFold(groups=GROUPS, score="log_density"), by_refits("log_density", GROUPS)),
    "holdout function": (kx.Holdout(*VALIDATION, absolute_error), on_validation("absolute_error")),
    "holdout density": (kx.Holdout(*VALIDATION, "log_density"), on_validation("log_density")),
    "gcv": (kx.GCV(), oracles.gcv),
}


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_match_brute_force(x64, case):
    (objective, oracle), model = CASES[case], problems.table_model(mean="linear" if "groups" in case else "constant")
    value, gradient = jax.jit(jax.value_and_grad(lambda model: objective(model, X, Y, WEIGHT)))(model)
    assert_allclose(value, oracle(model, X, Y, WEIGHT), rtol=1e-10)
    oracles.assert_gradient(gradient, lambda model: oracle(model, X, Y, WEIGHT), model)


@pytest.mark.parametrize("solver", [kx.Cholesky(), kx.Eigen()], ids=["Cholesky", "Eigen"])
def test_folds_that_span_tiles_have_gradients_to_the_data(x64, solver):
    point, labels = (problems.table_model(solver=solver, mean="zero"), *problems.table(150)), np.arange(150) % 4
    value, gradient = jax.jit(jax.value_and_grad(lambda point: kx.KFold(groups=labels)(*point)))(point)
    assert_allclose(value, by_refits("squared_error", labels)(*point), rtol=1e-10)
    oracles.assert_gradient(gradient, lambda point: by_refits("squared_error", labels)(*point), point)


def test_a_splitter_scores_as_scikit_learn_does():
    splitter = model_selection.KFold(4, shuffle=True, random_state=0)
    predictions = model_selection.cross_val_predict(
        KernelRidge(0.1, kernel="rbf", gamma=0.5), x[:, None], y, cv=splitter
    )
    assert_allclose(kx.KFold(splitter)(PLAIN, x, y), np.mean((predictions - y) ** 2), rtol=1e-10)


def test_as_many_folds_as_rows_is_leave_one_out():
    assert_allclose(kx.KFold(40)(PLAIN, x, y), kx.LeaveOneOut()(PLAIN, x, y), rtol=1e-10)


def test_groups_in_any_form():
    labels = np.arange(40) // 10
    forms = labels, labels.tolist(), labels.astype(str), labels.astype("datetime64[D]"), pd.Categorical(labels)
    losses = [kx.KFold(groups=form)(PLAIN, x, y) for form in forms]
    losses.append(kx.KFold(model_selection.GroupKFold(4), groups=labels)(PLAIN, x, y))
    assert_allclose(losses, by_refits("squared_error", labels)(PLAIN, x, y, None), rtol=1e-10)


def test_folds_are_dealt_at_random_so_sorted_rows_do_not_force_extrapolation():
    assert kx.KFold(4)(PLAIN, x, y) < 2 * kx.LeaveOneOut()(PLAIN, x, y)


def test_a_score_may_be_one_number_and_sees_the_shape_of_y():
    def worst(predictions, targets):
        assert predictions.shape == targets.shape == (40,)
        return jnp.abs(predictions - targets).max()

    residuals = oracles.refits(PLAIN, x, y, None, np.arange(40))[0]
    assert_allclose(kx.LeaveOneOut(worst)(PLAIN, x, y), np.abs(residuals).max(), rtol=1e-10)
    with pytest.raises(ValueError, match="a loss for each of the 40 rows"):
        kx.LeaveOneOut(worst)(PLAIN, x, y, WEIGHT)


def test_a_fold_that_leaves_the_mean_undetermined_is_refused_or_right():
    # The last column is non-zero in one row, so without that row nothing is known of its slope.
    rows = np.column_stack([X[:, :2], np.arange(40) == 5])
    tests = np.eye(40, dtype=bool)
    errors = [MODEL.fit(rows[~test], Y[~test]).predict(rows[test]) - Y[test] for test in tests]
    try:
        loss = kx.LeaveOneOut()(MODEL, rows, Y)
    except kx.SolverError as error:
        assert "mean" in str(error)
    else:
        assert_allclose(loss, np.mean(np.square(errors)), rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kx.KFold(1), "at least 2"),
        (lambda: kx.KFold(2.5), "integer"),
        (lambda: kx.KFold("five"), "integer"),
        (lambda: kx.KFold(41), "only 40 rows"),
        (lambda: kx.KFold(7, groups=GROUPS), "only 6 groups"),
        (lambda: kx.KFold(groups=GROUPS[1:]), "groups has 39 labels"),
        (lambda: kx.KFold(groups=np.zeros(40)), "at least two folds"),
        (lambda: kx.KFold(groups=[1.0, np.nan] * 20), "missing label at row 1"),
        (lambda: kx.KFold(groups=pd.array(["a", None] * 20)), "missing label at row 1"),
        (lambda: kx.KFold(model_selection.ShuffleSplit(random_state=0)), "every row exactly once"),
        (lambda: kx.KFold(model_selection.TimeSeriesSplit()), "every row exactly once"),
        (lambda: kx.LeaveOneOut("accuracy"), "score must be"),
        (lambda: kx.Holdout(X, Y[1:]), "y_val has 39 rows, but X_val has 40"),
        (lambda: kx.Holdout(X[:, :2], Y), "X_val has 2 columns"),
        (lambda: kx.Holdout(X, Y[:, 0]), "y_val has 1 outputs"),
        (lambda: kx.Holdout(X * np.nan, Y), "X_val contains NaN"),
    ],
)
def test_misuse_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()(MODEL, X, Y)
