import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernax as kx
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("x64")

STATIONARY = [kx.RBF(), *(kx.Matern(nu=nu) for nu in (0.5, 1.5, 2.5)), kx.RationalQuadratic(), kx.Laplacian()]


@pytest.mark.parametrize("columns", [1, 3])
def test_first_derivatives_are_finite_where_points_meet(columns):
    kernel = sum([*STATIONARY, kx.Periodic()])
    gradient = jax.jit(jax.grad(lambda kernel, x, z: kernel.evaluate(x, z), (0, 1, 2)))
    for gap in (0.0, 1e-8):
        x = np.full(columns, 0.3)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient(kernel, x, x + gap)))


@pytest.mark.parametrize("columns", [1, 3])
def test_the_variance_of_a_slope(columns):
    @jax.jit
    def mixed(x):
        kernels = kx.RBF(), kx.Matern(nu=1.5), kx.Matern(nu=2.5)
        return [jax.jacfwd(jax.grad(kernel.evaluate), 1)(x, x) for kernel in kernels]

    for result, expected in zip(mixed(np.full(columns, 0.3)), (1, 3, 5 / 3), strict=True):
        assert_allclose(result, expected * np.eye(columns), atol=1e-12)


def test_gradients_to_both_inputs_and_the_parameters():
    rng = np.random.default_rng(0)
    kernel = kx.Matern(rng.uniform(2, 4, 11), 0.5) + kx.Laplacian(9.0) * kx.Matern(3.0, 1.5)
    point, weights = (kernel, rng.normal(size=(9, 11)), rng.normal(size=(20, 11))), rng.normal(size=(9, 20))
    gradient = jax.jit(jax.grad(lambda point: (point[0](*point[1:]) * weights).sum()))(point)
    oracles.assert_gradient(gradient, lambda point: (oracles.gram(*point) * weights).sum(), point)


def test_lengthscale_gradients_survive_widely_spread_rows():
    rng = np.random.default_rng(0)
    X = np.repeat(1e7 * rng.normal(size=(8, 3)), 5, axis=0) + rng.normal(size=(40, 3))
    kernel = kx.RBF([1.0, 2.0, 3.0])
    gradient = jax.jit(jax.grad(lambda kernel: kernel(X).sum()))(kernel)
    oracles.assert_gradient(gradient, lambda kernel: oracles.gram(kernel, X).sum(), kernel)


def test_a_batch_of_kernels():
    X, lengthscales = problems.table(10)[0], np.array([1e-3, 1.0, 2.0])
    batch = jax.jit(jax.vmap(lambda lengthscale: kx.RBF(lengthscale)(X)))(lengthscales)
    assert_allclose(batch, [oracles.gram(kx.RBF(lengthscale), X) for lengthscale in lengthscales], atol=1e-13)
