"""check_kernel passes every kernel of ours, and names what is wrong with broken ones."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernax as kx
from kernax.testing import KernelCheckError, check_kernel

OURS = [
    kx.RBF([1.0, 2.0, 3.0]),
    kx.Matern(nu=0.5),
    kx.Matern(nu=1.5),
    kx.Matern(nu=2.5),
    kx.RationalQuadratic(),
    kx.Laplacian(),
    kx.Periodic(period=[1.0, 2.0, 3.0]),
    kx.SpectralMixture(2, columns=3),
    kx.Polynomial(2),
    kx.RandomWalk([0.5, -1.0, 2.0]),
    kx.Changepoint(kx.RBF(), 2.0 * kx.Linear(), location=0.3, column=1),
    2.0 * kx.Linear().on([0, 2]) ** 2 + 1.0,
]


@pytest.mark.parametrize("kernel", OURS, ids=str)
def test_our_kernels_pass(kernel):
    assert check_kernel(kernel, columns=3) is None


def test_a_network_passes():
    assert check_kernel(kx.RBF().after(eqx.nn.Linear(3, 2, key=jax.random.key(0))), columns=3) is None


def test_a_given_matrix_passes_only_if_definite():
    assert check_kernel(kx.Precomputed([[2.0, 1.0], [1.0, 2.0]]), [0, 1]) is None
    with pytest.raises(KernelCheckError, match="not positive semi-definite"):
        check_kernel(kx.Precomputed([[1.0, 2.0], [2.0, 1.0]]), [0, 1])


def test_no_kernel_of_ours_is_left_unchecked():
    public = {name for name, value in vars(kx).items() if isinstance(value, type) and issubclass(value, kx.Kernel)}
    assert {name for name in public if name not in str(OURS)} == {"Kernel", "Radial", "Constant", "Precomputed"}


def test_a_rough_kernel_of_a_users_passes():
    class Brownian(kx.Kernel):
        def evaluate(self, x, z):
            return jnp.minimum(x[0], z[0])

    assert check_kernel(Brownian(), columns=1) is None


class Skewed(kx.Kernel):
    def evaluate(self, x, z):
        return x[0] * z[1]


class Triangle(kx.Kernel):
    """Definite in one dimension only, with a norm that has no derivative at 0."""

    def evaluate(self, x, z):
        return jnp.maximum(1 - jnp.linalg.norm(x - z), 0)


class Undeclared(kx.Kernel):
    width: float = 1.0


class Detached(kx.Kernel):
    size: jax.Array = kx.positive(1.0)

    def evaluate(self, x, z):
        return jax.lax.stop_gradient(self.size) * x @ z


class Undefined(kx.Kernel):
    def evaluate(self, x, z):
        return jnp.log(-x @ z)


class CentredOnItsRows(kx.Kernel):
    def evaluate(self, x, z):
        return x @ z

    def block(self, X, Z, dtype):
        return (X - X.mean(axis=0)) @ (Z - Z.mean(axis=0)).T


class WrongFeatures(kx.Linear):
    def features(self, X):
        return X, jnp.full(X.shape[1], 2.0)

    def start(self, guess):
        return kx.RBF(), 1.0


@pytest.mark.parametrize(
    ("kernel", "faults"),
    [
        (Skewed(), ["not symmetric"]),
        (Triangle(), ["not positive semi-definite", "derivative in inputs is not finite"]),
        (Undeclared(), ["width is not declared"]),
        (Detached(), ["derivative in kernel.size is wrong"]),
        (Undefined(), ["not finite"]),
        (CentredOnItsRows(), ["other rows of X", "other rows of Z", "evaluate disagrees", "diagonal dis", "dtype"]),
        (WrongFeatures(), ["features disagrees", "wrong feature_count", "start changes"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_names_the_faults_of_a_broken_kernel(kernel, faults):
    with pytest.raises(KernelCheckError) as caught:
        check_kernel(kernel, np.random.default_rng(0).uniform(0, 2, (64, 2)))
    assert [fault for fault in faults if fault not in str(caught.value)] == []
