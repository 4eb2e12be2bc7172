import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from tests import oracles, problems

X = problems.table(10)[0]


@pytest.mark.parametrize(
    "formula",
    [
        "2 * RBF(lengthscale=[1, 3]) + Periodic(lengthscale=1, period=7).on([0]) * Linear(offset=0)",
        "(Matern(lengthscale=0.1235, nu=1.5) + 3) * Laplacian(lengthscale=1e+06)",
        "(Linear(offset=1) * Polynomial(degree=2, scale=1, offset=1)) ** 2",
        "(RationalQuadratic(lengthscale=1, alpha=2) ** 3).on([0, 2])",
        "Constant(value=2).on([0])",
    ],
)
def test_a_kernel_prints_as_the_expression_that_builds_it(formula):
    kernel = eval(formula, dict(vars(kx)))
    assert str(kernel) == repr(kernel) == formula


def test_sums_and_products_are_flat():
    a, b, c = kx.RBF(), kx.Linear(), kx.Matern()
    assert len((a + (b + c)).terms) == len(sum([a, b, c]).terms) == len((2 * (a * b)).factors) == 3


@pytest.mark.parametrize("number", [2, 2.0, np.float64(2), np.int32(2), np.array(2.0), jnp.array(2.0)], ids=repr)
def test_a_number_goes_on_either_side(number):
    kernel = kx.Linear()
    assert str(number * kernel + number) == "2 * Linear(offset=0) + 2"
    assert str(number + kernel * number) == "2 + Linear(offset=0) * 2"


@pytest.mark.parametrize("columns", [2, [-1], np.array([2]), range(2, 3), [False, False, True]], ids=repr)
def test_ways_to_name_a_column(columns):
    assert_allclose(kx.Linear().on(columns).diag(X), X[:, 2] ** 2)


def test_features_reproduce_the_kernel(x64):
    layer = problems.Layer(np.arange(6.0).reshape(2, 3) / 6)
    kernel = (kx.Linear(0.5).on([0, 2]) + 2.0) ** 2 * kx.Linear().after(layer) + kx.Polynomial(3, 0.5, 2.0)
    features, variances = map(np.asarray, jax.jit(type(kernel).features)(kernel, X))
    assert features.shape == (len(X), kernel.feature_count(3))
    assert_allclose(features * variances @ features.T, oracles.gram(kernel, X), atol=1e-12)
    assert (kernel + kx.RBF()).feature_count(3) == np.inf
