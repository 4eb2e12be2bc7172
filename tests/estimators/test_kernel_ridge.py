"""KernelRidge against scikit-learn's."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import kernel_ridge
from sklearn.gaussian_process import kernels as gp
from sklearn.model_selection import GridSearchCV

from kernax.estimators import KernelRidge
from kernax.estimators.translation import translate_object
from tests import oracles, problems

X, Y, WEIGHT = problems.table()
X, Z = np.abs(X), np.abs(problems.table(seed=1)[0])

# scikit-learn warns when it turns to least squares for an indefinite matrix.
pytestmark = pytest.mark.filterwarnings("ignore:Singular matrix")


def agreeing(X, y, Z, weight=None, **arguments):
    ours, theirs = (cls(**arguments).fit(X, y, weight) for cls in (KernelRidge, kernel_ridge.KernelRidge))
    assert_allclose(ours.dual_coef_, theirs.dual_coef_, rtol=1e-7, atol=1e-8, strict=True)
    assert_allclose(ours.predict(Z), theirs.predict(Z), rtol=1e-7, atol=1e-8, strict=True)
    return ours


@pytest.mark.parametrize(
    ("arguments", "translated"),
    [
        ({"kernel": "linear"}, True),
        ({"kernel": "rbf"}, True),
        ({"kernel": "laplacian", "gamma": 0.7}, True),
        ({"kernel": "poly", "degree": 2, "gamma": 0.3, "coef0": 0.5}, True),
        ({"kernel": "rbf", "gamma": 0}, False),
        ({"kernel": "polynomial", "degree": 1.5}, False),
        ({"kernel": "poly", "coef0": -1}, False),
        ({"kernel": "sigmoid", "gamma": 2.0, "coef0": -1}, False),
        ({"kernel": "cosine"}, False),
        ({"kernel": "chi2", "gamma": 1.0}, False),
        ({"kernel": "additive_chi2"}, False),
        ({"kernel": lambda x, z, c: c * np.minimum(x, z).sum(), "kernel_params": {"c": 2.0}}, False),
        ({"kernel": gp.RBF(1.3)}, True),
        ({"kernel": gp.RBF() + gp.WhiteKernel(0.5)}, False),
        ({"kernel": gp.ExpSineSquared(1.0, 2.0)}, False),
    ],
    ids=lambda value: str(getattr(value["kernel"], "__name__", value["kernel"])) if isinstance(value, dict) else "",
)
def test_kernels_agree(arguments, translated):
    assert (agreeing(X, Y, Z, WEIGHT, alpha=0.1, **arguments).kernel_ is not None) == translated


@pytest.mark.parametrize(
    ("kernel", "columns"),
    [
        (2.0 * gp.RBF([1.0, 2.0, 3.0]) + gp.DotProduct(0.7) ** 2, 3),
        (gp.Matern([1.5], nu=0.5) * gp.Matern(2.0, nu=1.5) + gp.Matern(nu=2.5) + gp.Matern(0.7, nu=np.inf), 3),
        (gp.RationalQuadratic(0.8, 1.7) * gp.ExpSineSquared(1.3, 2.1), 1),
    ],
)
def test_translated_formulas_are_identical(kernel, columns):
    inputs = X[:, :columns], Z[:, :columns]
    assert_allclose(oracles.gram(translate_object(kernel, columns), *inputs), kernel(*inputs), rtol=1e-12)


def test_other_formulas_are_not_translated():
    class Own(gp.RBF):
        pass

    kernels = [Own(), gp.Matern(nu=1.0), gp.RBF() ** 0.5, gp.RBF() * gp.ConstantKernel(-1.0), gp.PairwiseKernel()]
    assert [translate_object(kernel, 3) for kernel in kernels] == [None] * 5


@pytest.mark.parametrize("y", [Y[:, 0], Y[:, :1]], ids=["flat", "column"])
@pytest.mark.parametrize("weight", [None, 2.0, np.arange(40) % 3], ids=["none", "scalar", "integers"])
def test_shapes_and_weights_agree(y, weight):
    agreeing(X, y, Z, weight, kernel="rbf")


@pytest.mark.parametrize("kernel", ["rbf", "cosine"])
def test_each_output_has_its_own_alpha(kernel):
    agreeing(X, Y, Z, kernel=kernel, alpha=[3.0, 0.01])
    with pytest.raises(ValueError, match="one for each of 2 outputs"):
        KernelRidge([1.0, 2.0, 3.0]).fit(X, Y)


def test_precomputed_and_sparse_inputs_agree():
    agreeing(X @ X.T, Y, Z @ X.T, kernel="precomputed")
    agreeing(sparse.csr_array(X * (X > 0.5)), Y, sparse.csc_matrix(Z), kernel="rbf")
    agreeing(sparse.csc_matrix(X * (X > 0.5)), Y, Z)
    agreeing(X, Y, sparse.csr_array(Z), kernel="rbf")


def test_grid_search_over_scikit_learns_kernels():
    x, y, z, truth = problems.trend_with_oscillation()
    kernel = gp.ExpSineSquared() * (gp.ConstantKernel() * gp.DotProduct(1.0))
    grid = {"kernel__k1__length_scale": [0.1, 1, 10], "kernel__k1__periodicity": [0.1, 1, 10]}
    search = GridSearchCV(KernelRidge(kernel=kernel), grid, cv=5, scoring="neg_mean_squared_error").fit(x, y)
    assert search.best_params_ == {"kernel__k1__length_scale": 1, "kernel__k1__periodicity": 10}
    assert np.mean((search.predict(z) - truth) ** 2) == pytest.approx(0.00641, abs=5e-6)


def test_without_a_penalty_repeated_inputs_get_their_mean():
    inputs, targets = np.vstack([X[:10], X[:1]]), np.vstack([Y[:10], Y[:1] + 1])
    model = KernelRidge(0.0, kernel="rbf").fit(inputs, targets)
    assert_allclose(model.predict(X[:10]), np.vstack([Y[:1] + 0.5, Y[1:10]]), atol=1e-8)
    assert "singular" in model.reports_[0].note


@pytest.mark.parametrize("alpha", [0.0, 1e-14])
def test_a_singular_matrix_gives_an_accurate_fit_and_says_what_was_done(alpha):
    x = np.linspace(0, 4 * np.pi, 100)[:, None]
    model = KernelRidge(alpha, kernel="rbf", gamma=0.5 / 1.47**2).fit(x, np.sin(x[:, 0]))
    assert_allclose(model.predict(x), np.sin(x[:, 0]), atol=1e-5)
    assert model.reports_[0].note or model.reports_[0].residual < 1e-8


def test_the_fit_keeps_no_factor():
    assert KernelRidge(kernel="rbf").fit(X, Y).fit_.cache is None
