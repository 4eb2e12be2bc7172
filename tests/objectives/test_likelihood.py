import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import kernax as kx
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("either_engine")

pytestmark = pytest.mark.usefixtures("x64")

LOSS = kx.MarginalLikelihood()
value_and_grad = jax.jit(jax.value_and_grad(LOSS))


@pytest.mark.parametrize(("lam", "nu", "rtol"), [(0.1, 2.5, 1e-10), (1e-10, 2.5, 1e-6)])
def test_value_and_gradient_are_scikit_learns(lam, nu, rtol):
    X, Y, _ = problems.table(300)
    model = kx.Ridge(1.5 * kx.Matern([1.0, 2.0, 3.0], nu), lam)
    kernel = 1.5 * kernels.Matern([1.0, 2.0, 3.0], nu=nu) + kernels.WhiteKernel(lam)
    reference = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(X, Y)
    expected, slopes = reference.log_marginal_likelihood(kernel.theta, eval_gradient=True)
    value, gradient = value_and_grad(model, X, Y)
    assert_allclose(value, -expected, rtol=rtol)
    in_logs = np.hstack(jax.tree.leaves(gradient)) * np.hstack(jax.tree.leaves(model))
    assert_allclose(in_logs[:-1], -slopes, rtol=rtol)


def test_gradient_of_a_composed_kernel():
    X, Y, weight = problems.table(150)
    model = kx.Ridge(problems.composed_kernel(), 0.05, "constant", scale=[0.7, 1.9])
    value, gradient = value_and_grad(model, X, Y, weight)
    assert_allclose(value, oracles.likelihood(model, X, Y, weight), rtol=1e-11)
    oracles.assert_gradient(gradient, lambda model: oracles.likelihood(model, X, Y, weight), model)


@pytest.mark.parametrize("solver", [kx.Cholesky(), kx.Eigen()], ids=["Cholesky", "Eigen"])
def test_gradients_reach_the_data(solver):
    point = problems.table_model(solver=solver), *problems.table(150)
    value, gradient = jax.jit(jax.value_and_grad(lambda point: LOSS(*point)))(point)
    assert_allclose(value, oracles.likelihood(*point), rtol=1e-11)
    oracles.assert_gradient(gradient, lambda point: oracles.likelihood(*point), point)


def test_rows_of_weight_zero_add_nothing():
    (X, Y, weight), model = problems.table(), problems.table_model()
    used = weight > 0
    assert_allclose(LOSS(model, X, Y, weight), LOSS(model, X[used], Y[used], weight[used]), rtol=1e-12)


def test_vmap_of_grad_keeps_a_failure_to_its_own_lane():
    (x, y), lams = problems.curve(), np.array([0.1, 0.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(lambda lam: LOSS(kx.Ridge(kx.RBF(), lam), x, y))))(lams)
    assert_allclose(slopes[0], oracles.slope(lambda lam: oracles.likelihood(kx.Ridge(kx.RBF(), lam), x, y), 0.1, 1))
    assert np.isnan(values[1]) and np.isnan(slopes[1])


def test_a_singular_system_raises():
    with pytest.raises(kx.SolverError, match="Raise lam"):
        LOSS(kx.Ridge(kx.RBF(), 0.0), *problems.curve())


def test_the_gradient_needs_less_memory_than_the_matrix():
    shape = jax.ShapeDtypeStruct((8192, 3), float), jax.ShapeDtypeStruct((8192,), float)
    program = value_and_grad.lower(kx.Ridge(kx.RBF([1.0, 2.0, 3.0])), *shape).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8192**2 * 8
