"""The estimators inside scikit-learn's machinery."""

import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import kernax as kx
from kernax.estimators import KernelClassifier, KernelRegressor, KernelRidge
from tests import problems

X, Y, _ = problems.table(60)


@parametrize_with_checks(
    [
        KernelRegressor(progress=False),
        KernelClassifier(progress=False),
        KernelRidge(),
        KernelRidge(kernel="precomputed"),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_pipelines_cross_validate():
    assert cross_val_score(make_pipeline(StandardScaler(), KernelRegressor()), X, Y[:, 0], cv=3).min() > 0.9
    assert cross_val_score(make_pipeline(StandardScaler(), KernelClassifier()), X, X[:, 1] > 0, cv=3).min() > 0.8


def test_grid_search_reaches_into_a_kernel_on_several_threads():
    pipeline = make_pipeline(KernelRegressor(kx.RBF(), frozen="*.lengthscale"))
    search = GridSearchCV(pipeline, {"kernelregressor__kernel__lengthscale": [0.01, 3.0]}, cv=2, n_jobs=2)
    with joblib.parallel_config("threading"):
        search.fit(X, Y[:, 0])
    assert search.best_params_ == {"kernelregressor__kernel__lengthscale": 3.0} and search.best_score_ > 0.9
    assert_allclose(search.best_estimator_[0].summary().lengthscales, 3.0)


def test_grid_search_runs_in_other_processes():
    grid = {"kernel__lengthscale": [0.01, 3.0]}
    serial, parallel = (GridSearchCV(KernelRidge(kernel=kx.RBF()), grid, cv=2, n_jobs=n).fit(X, Y) for n in (1, 2))
    assert_allclose(parallel.cv_results_["mean_test_score"], serial.cv_results_["mean_test_score"])


@pytest.mark.parametrize("cls", [KernelRegressor, KernelClassifier, KernelRidge])
def test_nested_parameters_make_a_new_kernel(cls):
    kernel = 2.0 * kx.Matern(1.0).on([0]) + kx.Linear()
    estimator = clone(cls(kernel=kernel))
    name = "kernel__terms__0__factors__1__kernel"
    assert estimator.get_params()[f"{name}__nu"] == 2.5
    estimator.set_params(**{f"{name}__nu": 0.5, f"{name}__lengthscale": 3, "kernel__terms__1": kx.RBF()})
    assert str(estimator.kernel) == str(2.0 * kx.Matern(3.0, 0.5).on([0]) + kx.RBF())
    assert "nu=2.5" in str(kernel)
    with pytest.raises(ValueError, match="lengthscale must be finite and positive"):
        estimator.set_params(**{f"{name}__lengthscale": -1})
    with pytest.raises(ValueError, match="Invalid parameter 'kernel__width'"):
        estimator.set_params(kernel__width=1)


@pytest.mark.parametrize("route", ["pickle", "save"])
def test_a_copy_predicts_the_same(route, tmp_path):
    def copied(estimator):
        if route == "pickle":
            return pickle.loads(pickle.dumps(estimator))
        kx.save(estimator, tmp_path / "model")
        return kx.load(tmp_path / "model")

    regressor, classifier = (
        KernelRegressor().fit(X, Y[:, 0]),
        KernelClassifier().fit(X, np.where(X[:, 1] > 0, "a", "b")),
    )
    copy = copied(regressor)
    assert_array_equal(copy.predict(X + 1), regressor.predict(X + 1))
    assert_allclose(copy.predict_interval(X + 1), regressor.predict_interval(X + 1), rtol=1e-10)
    assert str(copied(regressor).summary()) == str(regressor.summary())
    assert_array_equal(copied(classifier).predict_proba(X + 1), classifier.predict_proba(X + 1))
