"""Data, kernels and models that many tests share. Sharing their shapes shares their compiled programs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import kernax as kx


def curve(rows=40, noise=0.1, seed=0):
    """A noisy sine at sorted points of [−3, 3]."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(-3, 3, rows))
    return x, np.sin(x) + noise * rng.normal(size=rows)


def table(rows=40, seed=0):
    """X (rows, 3), y (rows, 2), and uneven weights of which every seventh is zero."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    y = np.column_stack([np.sin(X[:, 0]) + X[:, 1] + 3, np.cos(X[:, 1]) * X[:, 0]]) + 0.1 * rng.normal(size=(rows, 2))
    return X, y, rng.uniform(0.5, 2, rows) * (np.arange(rows) % 7 != 3)


def table_model(**settings):
    """A model for `table` with a lengthscale per column, a fitted mean and a scale per output."""
    defaults = {"lam": 0.05, "mean": "linear", "scale": [0.7, 1.9]}
    return kx.Ridge(1.5 * kx.RBF([1.0, 2.0, 3.0]), **defaults | settings)


def trend_with_oscillation():
    """50 noisy points of 0.2x² + 2 sin x, and 100 noise-free ones to test on."""
    rng = np.random.RandomState(42)
    x, z = np.sort(5 * rng.rand(50, 1), axis=0), np.linspace(0, 5, 100)[:, None]
    y, truth = (0.2 * a[:, 0] ** 2 + 2 * np.sin(a[:, 0]) for a in (x, z))
    return x, y + 0.2 * rng.normal(size=50), z, truth


class Cauchy(kx.Kernel):
    """A user's kernel, written on two points."""

    width: jax.Array = kx.positive(1.0)

    def evaluate(self, x, z):
        return 1 / (1 + (x - z) @ (x - z) / self.width**2)

    def oracle(self, X, Z):
        return 1 / (1 + np.sum((X[:, None] - Z) ** 2, axis=2) / self.width**2)


class Layer(eqx.Module):
    """A one-layer network, with a leaf that is not an array."""

    weight: jax.Array
    activation: object = jnp.tanh

    def __call__(self, x):
        return self.activation(self.weight @ x)

    def oracle(self, X):
        return np.tanh(X @ self.weight.T)


def composed_kernel():
    """Every kind of kernel and every way to combine them, for three columns."""
    layer = Layer(np.random.default_rng(0).normal(size=(3, 3)) / 2)
    return (
        1.5 * kx.Matern([1.0, 2.0, 3.0]) * kx.Periodic(1.5, 2.5).on([0])
        + (kx.Linear(0.5).on([1, 2]) + 0.3) ** 2 * kx.Laplacian([4.0, 5.0, 6.0])
        + kx.RationalQuadratic(0.8, 1.5).after(layer)
        + kx.Polynomial(2, 0.2, 0.7) * Cauchy(2.0)
    )


def without_host(patch):
    """Give every job to XLA, however small."""
    patch.setattr("kernax.engine._FACTORING_LIMITS", ())
    patch.setattr("kernax.engine._MOST_VALUES", -1)
    patch.setattr("kernax.engine._MOST_VALUES_IF_LARGE", -1)
    patch.setattr("kernax.solvers.primal.host_available", lambda: False)
