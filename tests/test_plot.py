"""Each plot draws the numbers that it claims to."""

import io
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import kernax as kx
from kernax import plot
from kernax.estimators import KernelClassifier, KernelRegressor

X = np.linspace(0, 5, 12)
Y = np.column_stack([np.sin(X), np.cos(3 * X)])
BROKEN_FORMULA = r"cost in $\frac{ or $"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def with_summary(**fields):
    return SimpleNamespace(summary=lambda: SimpleNamespace(**fields))


def test_fit_draws_scikit_learns_mean_and_band():
    given = plt.subplots()[1]
    ax = plot.fit(kx.Ridge(kx.RBF(), lam=0.1).fit(X, Y), X, Y, level=0.9, output=1, ax=given)
    assert ax is given
    reference = GaussianProcessRegressor(RBF(), alpha=0.1, optimizer=None).fit(X[:, None], Y[:, 1])
    grid, mean = ax.lines[0].get_data()
    np.testing.assert_allclose(mean, reference.predict(grid[:, None]), atol=1e-9)
    edge = ax.collections[0].get_paths()[0].vertices
    centre, std = reference.predict(edge[:, :1], return_std=True)
    np.testing.assert_allclose(np.abs(edge[:, 1] - centre), 1.6448536 * std, rtol=1e-6)
    np.testing.assert_array_equal(ax.collections[1].get_offsets(), np.column_stack([X, Y[:, 1]]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass the data"),
        ({"X": Y}, "one column"),
        ({"X": X, "level": 95}, "level"),
        ({"X": X, "output": 2}, "2 out"),
    ],
)
def test_fit_refuses_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        plot.fit(kx.Ridge(kx.RBF(), lam=0.1).fit(X, Y), **arguments)


def test_lam_path_marks_each_outputs_best():
    path = kx.lam_path(kx.Ridge(kx.RBF()), X, Y, [10.0, 0.0, 1e-3, 0.1])
    ax = plot.lam_path(path)
    np.testing.assert_array_equal(ax.lines[1].get_xydata().T, [[1e-3, 0.1, 10], path.leave_one_out[[2, 3, 0], 1]])
    best = path.lams[[0, 2, 3]][path.leave_one_out[[0, 2, 3]].argmin(axis=0)]
    assert [dot.get_offsets()[0, 0] for dot in ax.collections] == best.tolist()
    assert len(plot.lam_path(path, "degrees_of_freedom").lines) == 1


def test_history_keeps_a_negative_loss_in_view():
    ax = plot.history(SimpleNamespace(history=np.array([1e6, 3.0, -20.0]), loss_name=BROKEN_FORMULA))
    ax.figure.savefig(io.BytesIO())
    assert ax.lines[0].get_ydata().tolist() == [1e6, 3, -20] and ax.get_ylim()[0] < -20


def test_samples_have_the_kernels_covariance():
    ax = plot.samples(4.0 * kx.RBF(), [0.0, 1.0], count=400)
    np.testing.assert_allclose(
        np.cov([line.get_ydata() for line in ax.lines], rowvar=False), [[4, 2.43], [2.43, 4]], atol=0.8
    )


def test_relevance_ranks_columns_and_keeps_their_names_as_text():
    ax = plot.relevance(with_summary(columns=[7, BROKEN_FORMULA, "noise"], relevance=[0.3, 0.6, 0.1]), most=2)
    ax.figure.savefig(io.BytesIO())
    assert [label.get_text() for label in ax.get_yticklabels()] == [BROKEN_FORMULA, "7"]
    assert [bar.get_width() for bar in ax.patches] == [0.6, 0.3]


@pytest.fixture(scope="module")
def estimator():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({BROKEN_FORMULA: rng.uniform(0, 5, 200), "kind": rng.choice(["$a", "b$"], 200)})
    return KernelRegressor().fit(
        table, np.sin(table[BROKEN_FORMULA]) + (table.kind == "$a") + 0.1 * rng.normal(size=200)
    )


def test_effects_follow_each_column_within_their_bands(estimator):
    wave, kind = plot.effects(estimator)
    wave.figure.savefig(io.BytesIO())
    x, mean = wave.lines[0].get_data()
    assert np.ptp(mean - np.sin(x)) < 0.15 and wave.get_xlabel() == BROKEN_FORMULA
    edge = wave.collections[0].get_paths()[0].vertices
    assert 0.01 < np.median(np.abs(edge[:, 1] - np.interp(edge[:, 0], x, mean))) < 0.1
    assert [label.get_text() for label in kind.get_xticklabels()] == ["$a", "b$"]
    assert np.diff(kind.lines[0].get_ydata()) == pytest.approx(-1, abs=0.1)
    with pytest.raises(ValueError, match=r"\['colour'\] are not among"):
        plot.effects(estimator, "colour")


def test_residuals_and_coverage_are_the_held_out_ones(estimator):
    summary = estimator.summary()
    inside, outside = (dots.get_offsets() for dots in plot.residuals(estimator).collections)
    np.testing.assert_array_equal(
        outside.T, [summary.predictions[~summary.covered], summary.residuals[~summary.covered]]
    )
    assert len(inside) / 200 == summary.coverage == pytest.approx(plot.coverage(estimator).lines[0].get_ydata().mean())
    promised, observed = plot.calibration(estimator).lines[0].get_data()
    np.testing.assert_allclose(observed, promised, atol=0.1)


def test_fit_takes_an_estimator_with_times_or_classes():
    table = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=40)})
    regressor = KernelRegressor().fit(table, y := np.sin(np.arange(40) / 5))
    grid, mean = plot.fit(regressor, table, y, noise=True).lines[0].get_data()
    np.testing.assert_allclose(mean, regressor.predict(pd.DataFrame({"day": grid})), atol=1e-6)
    classifier = KernelClassifier().fit(table, labels := np.where(y > 0, "up", "down"))
    grid, mean = plot.fit(classifier, table.day, labels).lines[0].get_data()
    np.testing.assert_allclose(mean, classifier.predict_proba(pd.DataFrame({"day": grid}))[:, 1], atol=1e-6)


def test_components_are_drawn_about_their_averages_under_their_names():
    fit = kx.Ridge(kx.RBF() + kx.Linear(), 0.1, "constant").fit(X, Y)
    axes = plot.components(fit, X, grid=X, names=[BROKEN_FORMULA], output=1)
    assert [ax.get_title("left") for ax in axes] == [BROKEN_FORMULA, "Linear(offset=0)"]
    for ax, part in zip(axes, fit.components(X), strict=False):
        np.testing.assert_allclose(ax.lines[0].get_ydata(), part.mean[:, 1] - part.mean[:, 1].mean(), atol=1e-12)
    axes[0].figure.savefig(io.BytesIO())
