"""What `summary()` reports."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kernax as kx
from kernax.estimators import KernelRegressor
from kernax.estimators.relevance import lengthscales

RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (60, 3))
NOISE = RNG.normal(size=60)
y = 5000 + 30 * (np.sin(2 * X[:, 0]) + X[:, 1] + 0.1 * NOISE)
HOSTILE = "<script>alert(1)</script>\n\x1b[2J"


@pytest.fixture(scope="module")
def model():
    return KernelRegressor().fit(pd.DataFrame({"wave": X[:, 0], "slope": X[:, 1], HOSTILE: X[:, 2], "same": 1}), y)


def test_figures_match_refits_where_nothing_is_tuned():
    model = KernelRegressor(900 * kx.Matern([2.0, 9.0, 99.0]), likelihood=kx.Gaussian(), frozen=["kernel", "lam"]).fit(
        X, y
    )
    summary, inputs = model.summary(), X
    errors, variances = np.empty((2, 60))
    for row in range(60):
        fit = model.fit_.model.fit(inputs, y[:, None], np.arange(60) != row)
        errors[row], variances[row] = (
            y[row] - fit.predict(inputs[[row]]).item(),
            fit.variance(inputs[[row]], True).item(),
        )
    z = errors / np.sqrt(variances / model.fit_.model.lam) / summary.noise
    assert_allclose(summary.standardized_residuals, z, atol=1e-6)
    assert_array_equal(summary.rows, range(60))
    assert summary.error == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert summary.baseline_error == pytest.approx(y.std() * 60 / 59)
    assert summary.coverage == np.mean(np.abs(z) < 1.96) >= 0.95


def test_a_clean_table_has_no_trouble(model):
    summary = model.summary()
    assert summary.noise == pytest.approx(3, rel=0.3)
    assert (summary.solver, summary.converged, summary.trouble) == ("Cholesky", True, ())


def test_relevance_is_each_columns_share_of_the_spread(model):
    summary = model.summary()
    assert summary.columns == ("wave", "slope", HOSTILE, "same") and summary.irrelevant == (HOSTILE, "same")
    assert_allclose(
        summary.relevance, 30 * np.array([np.sin(2 * X[:, 0]).std(), X[:, 1].std(), 0, 0]) / y.std(), atol=0.05
    )


def test_lengthscales_are_in_the_columns_own_units(model):
    table = pd.DataFrame({"wave": pd.to_timedelta(X[:, 0], unit="h"), "slope": 1000 * X[:, 1], "x": X[:, 2], "same": 2})
    expected = model.summary().lengthscales * [1 / 24, 1000, 1, 1]
    assert_allclose(KernelRegressor().fit(table, y).summary().lengthscales, expected, rtol=1e-4)
    assert 1 < expected[0] * 24 < 6 and np.isinf(expected[3])


def test_lengthscales_of_a_composed_kernel():
    kernel = 100 * kx.RBF([2.0, 500.0]).on([1, 0]) + (kx.RBF(3.0) * kx.RBF(4.0)).on([0, 1]) + kx.Linear()
    assert_allclose(lengthscales(kernel, np.arange(3), np.ones(3), 3), [2.4, 2.0, np.nan])


def test_names_stay_text(model):
    summary = model.summary()
    html, text = summary._repr_html_(), str(summary)
    assert "<script" not in html and "&lt;script&gt;alert(1)" in html
    assert "\x1b" not in text and r"</script>\n\x1b[2J" in text
    for words in ("leave-one-out RMSE", "does not matter", "constant", "converged", "No trouble found"):
        assert words in html and words in text


@pytest.mark.parametrize(
    ("rows", "targets", "words"),
    [
        (60, NOISE, "no better than the mean"),
        (8, y, "too few distinct rows"),
        (60, y + 400 * (np.arange(60) == 17), "row 17"),
    ],
    ids=["noise", "few", "outlier"],
)
def test_trouble_is_named(rows, targets, words):
    assert words in " ".join(KernelRegressor().fit(X[:rows], targets[:rows]).summary().trouble)
