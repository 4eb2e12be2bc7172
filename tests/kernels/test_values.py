import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import kernels as sk
from sklearn.metrics import pairwise

import kernax as kx
from tests import oracles, problems

pytestmark = pytest.mark.usefixtures("either_engine")

X, Z = problems.table(40)[0], problems.table(9, seed=1)[0]
ARD = np.array([0.5, 1.0, 2.0])
COMPOSED = problems.composed_kernel()

PAIRS = [
    (kx.RBF(ARD), sk.RBF(ARD)),
    *((kx.Matern(ARD, nu), sk.Matern(ARD, nu=nu)) for nu in (0.5, 1.5, 2.5)),
    (kx.RationalQuadratic(1.3, 0.7), sk.RationalQuadratic(1.3, 0.7)),
    (kx.Laplacian(2.0), lambda X, Z: pairwise.laplacian_kernel(X, Z, gamma=0.5)),
    (kx.Periodic(0.8, 1.7).on([1]), lambda X, Z: sk.ExpSineSquared(0.8, 1.7)(X[:, [1]], Z[:, [1]])),
    (kx.Polynomial(3, 0.5, 2.0), lambda X, Z: pairwise.polynomial_kernel(X, Z, 3, 0.5, 2.0)),
    ((2.0 * kx.Linear(0.25) + 1.0) ** 2, (2.0 * sk.DotProduct(0.5) + 1.0) ** 2),
]


@pytest.mark.parametrize(("kernel", "reference"), PAIRS, ids=[str(kernel) for kernel, _ in PAIRS])
def test_formulas_are_scikit_learns(kernel, reference):
    assert_allclose(kernel(X, Z), reference(X, Z), rtol=1e-12)
    assert_allclose(oracles.gram(kernel, X, Z), reference(X, Z), rtol=1e-12)


def test_a_composed_kernel_over_several_tiles():
    rows, others = problems.table(300)[0], problems.table(600, seed=1)[0]
    square, cross = COMPOSED(rows), oracles.gram(COMPOSED, others, rows)
    assert_allclose(square, oracles.gram(COMPOSED, rows), rtol=1e-12)
    assert_array_equal(square, square.T)
    assert_allclose(COMPOSED.diag(rows), np.diag(square), rtol=1e-14)
    assert_allclose(COMPOSED(others, rows), cross, rtol=1e-12)


@pytest.mark.parametrize(("dtype", "error"), [(None, 1e-12), (np.float32, 1e-4)])
def test_matvec(dtype, error):
    rows, V, _ = problems.table(300)
    product = kx.RBF(ARD).matvec(rows, rows, V, dtype)
    assert product.dtype == np.float64
    assert_allclose(product, oracles.gram(kx.RBF(ARD), rows) @ V, rtol=error, atol=error)


@pytest.mark.parametrize("kind", [kx.RBF, kx.Laplacian, kx.Periodic])
def test_many_columns(kind):
    rng = np.random.default_rng(0)
    rows, kernel = rng.normal(size=(20, 19)), kind(rng.uniform(3, 9, 19))
    assert_allclose(kernel(rows), oracles.gram(kernel, rows), rtol=1e-12)


@given(st.integers(0, 99), st.integers(-3, 7), st.integers(0, 9))
def test_accuracy_does_not_depend_on_offset_or_spread(seed, spread, offset):
    rng = np.random.default_rng(seed)
    clusters = 10.0**offset + 10.0**spread * rng.normal(size=(8, 3))
    rows = np.repeat(clusters, 5, axis=0) + rng.normal(size=(40, 3))
    for kernel, _ in PAIRS[:4]:
        assert_allclose(kernel(rows, rows[:9]), oracles.gram(kernel, rows, rows[:9]), rtol=0, atol=1e-12)


@given(st.integers(0, 99))
def test_positive_semi_definite(seed):
    rng = np.random.default_rng(seed)
    kernel = jax.tree.map(lambda leaf: leaf * np.exp(rng.normal(size=leaf.shape)), COMPOSED)
    for values in map(np.linalg.eigvalsh, (kernel(rng.normal(size=(300, 3))), kx.Periodic()(rng.normal(size=(40, 5))))):
        assert values[0] >= -1e-13 * values[-1]


def test_a_users_kernel_on_rows_too_wide_for_one_pass():
    rows = np.random.default_rng(0).normal(size=(100, 300))
    assert_allclose(problems.Cauchy(20.0)(rows), oracles.gram(problems.Cauchy(20.0), rows), rtol=1e-12)


def test_a_users_radial_kernel_gets_a_lengthscale_per_column():
    class Gaussian(kx.Radial):
        def profile(self, r2):
            return jnp.exp(-r2 / 2)

    assert_allclose(Gaussian(ARD)(X, Z), sk.RBF(ARD)(X, Z), rtol=1e-12)


def test_a_precomputed_kernel_takes_row_numbers():
    matrix = sk.RBF()(X)
    assert_array_equal(kx.Precomputed(matrix)([3, 1], [0, 39]), matrix[[3, 1]][:, [0, 39]])
    for rows in ([3, 40], [3, -1], [3, 0.5]):
        with pytest.raises(ValueError, match="not finite"):
            kx.Precomputed(matrix)(rows, [0, 39])
    with pytest.raises(ValueError, match="symmetric"):
        kx.Precomputed(np.triu(matrix))


class Unsummed(kx.Kernel):
    def evaluate(self, x, z):
        return x * z


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Unsummed()(X), r"Unsummed.evaluate must return a scalar"),
        (lambda: kx.RBF([1.0, 2.0])(X), "lengthscale has shape"),
        (lambda: kx.RBF([1.0, 2.0]).diag(X), "lengthscale has shape"),
        (lambda: kx.Periodic(period=[1.0, 2.0])(X), "period has shape"),
        (lambda: (ARD * kx.RBF())(X), "one number"),
        (lambda: kx.RBF().on([3])(X), "out of range"),
        (lambda: kx.RBF().on([False, True])(X), "columns"),
        (lambda: kx.RBF()(X, Z[:, :2]), "Z has 2 columns, but X has 3"),
        (lambda: PAIRS[7][0](X * 1e200, Z), "overflows"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
